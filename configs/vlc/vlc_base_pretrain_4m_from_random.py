# Figure A3: no pretraining on images.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(init_cfg=None)
