# Pretrain VLC-Large from a supervised ImageNet ViT instead of MAE.
_base_ = './vlc_large_pretrain_4m.py'

model = dict(init_cfg=dict(checkpoint='google/vit-large-patch16-224'))
