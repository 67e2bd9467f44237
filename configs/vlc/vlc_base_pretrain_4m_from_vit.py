# Figure A3: from a ViT that learned ImageNet's classes. The MIM decoder is new.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(init_cfg=dict(checkpoint='google/vit-base-patch16-224'))
