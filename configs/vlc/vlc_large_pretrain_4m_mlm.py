# Pretrain VLC-Large with only masked language modeling (MLM).
_base_ = './vlc_large_pretrain_4m.py'

model = dict(mim_head=None, itm_head=None)
