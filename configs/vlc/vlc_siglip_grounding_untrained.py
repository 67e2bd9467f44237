# Test SigLIP on your grounding data with no training, as a baseline.
# Run: vlc-mm test THIS_FILE google/siglip-base-patch16-224
_base_ = ['../_base_/datasets/own_grounding.py', '../_base_/default_runtime.py']

model = dict(
    type='VLCGrounding',
    backbone=dict(type='SigLIPEncoder', img_size=_base_.image_size, depth=0),
    head=dict(activation='peaks'),
)
train_dataloader = val_dataloader = val_evaluator = None
test_cfg = dict()
default_hooks = dict(visualization=dict(type='GroundingVisualizationHook'))
