_base_ = './vlc_large_pretrain_4m.py'

model = dict(init_cfg=None)
