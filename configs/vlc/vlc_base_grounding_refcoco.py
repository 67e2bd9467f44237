# Fine-tune VLC-Base for grounding on RefCOCO, RefCOCO+ and RefCOCOg.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = [
    '../_base_/models/vlc_base_grounding.py',
    '../_base_/datasets/refcoco.py',
    '../_base_/schedules/grounding.py',
    '../_base_/default_runtime.py',
]

model = dict(backbone=dict(img_size=_base_.image_size))
default_hooks = dict(visualization=dict(type='GroundingVisualizationHook'))

# This batch size is for a GPU with 80 GB. docs/gpus.md gives the sizes for smaller GPUs.
train_dataloader = dict(batch_size=256)
