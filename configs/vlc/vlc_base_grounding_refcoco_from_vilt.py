# Train VLC-Base on the RefCOCO datasets from the weights of ViLT.
# This is figure 5 (right) of the paper.
_base_ = './vlc_base_grounding_refcoco.py'

model = dict(
    backbone=dict(embedding='vilt', patch_size=32),
    init_cfg=dict(checkpoint='dandelin/vilt-b32-mlm-itm'),
)
