# Pretrain VLC-Large from random weights instead of MAE.
_base_ = './vlc_large_pretrain_4m.py'

model = dict(init_cfg=None)
