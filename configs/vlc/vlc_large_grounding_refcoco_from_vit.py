# Train VLC-Large on the RefCOCO datasets from a supervised ViT, with no caption pretraining.
_base_ = './vlc_large_grounding_refcoco.py'

model = dict(init_cfg=dict(checkpoint='google/vit-large-patch16-224'))
