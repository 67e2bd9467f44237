# Pretrain VLC-Large with only image-text matching (ITM).
_base_ = './vlc_large_pretrain_4m.py'

model = dict(mim_head=None, mlm_head=None)
