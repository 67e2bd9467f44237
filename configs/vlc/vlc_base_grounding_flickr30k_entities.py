# The paper has no recipe for Flickr30k Entities, so this takes its schedule for RefCOCO.
# Start from a pretrained VLC: --cfg-options load_from=work_dirs/vlc_base_pretrain
_base_ = [
    '../_base_/models/vlc_base_grounding.py',
    '../_base_/datasets/flickr30k_entities.py',
    '../_base_/schedules/grounding.py',
    '../_base_/default_runtime.py',
]

model = dict(
    backbone=dict(img_size=_base_.image_size),
    # At the paper's fixed scale of 2, a map can be neither empty nor full.
    head=dict(scale=7.0, learn_scale=True, dice_weight=1.0),
)
default_hooks = dict(visualization=dict(type='GroundingVisualizationHook'))

# The most that suits a GPU of 80 GB. docs/gpus.md has the sizes for smaller ones.
train_dataloader = dict(batch_size=256)
