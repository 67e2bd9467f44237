# Start from a pretrained VLC: --cfg-options load_from=work_dirs/vlc_base_pretrain/iter_200000.pth
_base_ = [
    '../_base_/models/vlc_base_grounding.py',
    '../_base_/datasets/refcoco.py',
    '../_base_/schedules/grounding.py',
    '../_base_/default_runtime.py',
]

model = dict(backbone=dict(img_size=_base_.image_size))
default_hooks = dict(visualization=dict(type='GroundingVisualizationHook'))

# The most that suits a GPU of 80 GB. docs/gpus.md has the sizes for smaller ones.
train_dataloader = dict(batch_size=256)
