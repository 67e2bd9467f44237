# Train VLC-Base on the RefCOCO datasets from a supervised ViT, with no caption pretraining.
# This is figure 5 (right) of the paper. To start from MAE, use the parent config with no
# `load_from`.
_base_ = './vlc_base_grounding_refcoco.py'

model = dict(init_cfg=dict(checkpoint='google/vit-base-patch16-224'))
