# Pretrain VLC-Base from ViLT instead of MAE.
# The model uses ViLT's embeddings and 32-pixel patches. The MIM decoder starts from random weights.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(
    backbone=dict(embedding='vilt', patch_size=32),
    init_cfg=dict(checkpoint='dandelin/vilt-b32-mlm-itm'),
)
