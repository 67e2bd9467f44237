# Pretrain VLC-Base from random weights instead of MAE.
# This is an ablation in figure A3 of the paper.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(init_cfg=None)
