# Figure 5, right: from a supervised ViT. With no `load_from`, the parent config starts from MAE.
_base_ = './vlc_base_grounding_refcoco.py'

model = dict(init_cfg=dict(checkpoint='google/vit-base-patch16-224'))
