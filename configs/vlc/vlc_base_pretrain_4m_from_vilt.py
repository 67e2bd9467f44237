# From ViLT, with its embeddings and patches of 32 pixels. The MIM decoder is new.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(
    backbone=dict(embedding='vilt', patch_size=32),
    init_cfg=dict(checkpoint='dandelin/vilt-b32-mlm-itm'),
)
