# Fine-tune VLC-Base on gRefCOCO, where a phrase can refer to zero, one or many objects.
# The paper has no recipe for this dataset, so the schedule is the one for RefCOCO.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = [
    '../_base_/models/vlc_base_grounding.py',
    '../_base_/datasets/grefcoco.py',
    '../_base_/schedules/grounding.py',
    '../_base_/default_runtime.py',
]

model = dict(
    backbone=dict(img_size=_base_.image_size),
    # At the paper's fixed scale of 2, a map can be neither empty nor full.
    head=dict(scale=7.0, learn_scale=True, dice_weight=1.0),
)
default_hooks = dict(visualization=dict(type='GroundingVisualizationHook'))

# This batch size is for a GPU with 80 GB. docs/gpus.md gives the sizes for smaller GPUs.
train_dataloader = dict(batch_size=256)
