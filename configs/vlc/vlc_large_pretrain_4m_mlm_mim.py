# Pretrain VLC-Large with only masked language modeling (MLM) and masked image modeling (MIM).
_base_ = './vlc_large_pretrain_4m.py'

model = dict(itm_head=None)
