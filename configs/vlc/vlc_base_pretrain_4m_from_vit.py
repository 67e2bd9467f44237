# Pretrain VLC-Base from a supervised ImageNet ViT instead of MAE.
# This is an ablation in figure A3 of the paper. The MIM decoder starts from random weights.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(init_cfg=dict(checkpoint='google/vit-base-patch16-224'))
