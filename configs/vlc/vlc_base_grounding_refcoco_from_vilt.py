# Figure 5, right: from ViLT.
_base_ = './vlc_base_grounding_refcoco.py'

model = dict(
    backbone=dict(embedding='vilt', patch_size=32),
    init_cfg=dict(checkpoint='dandelin/vilt-b32-mlm-itm'),
)
