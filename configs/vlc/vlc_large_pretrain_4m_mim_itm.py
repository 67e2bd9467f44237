_base_ = './vlc_large_pretrain_4m.py'

model = dict(mlm_head=None)
