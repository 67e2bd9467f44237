_base_ = [
    '../_base_/models/vlc_base_pretrain.py',
    '../_base_/datasets/coco_captions.py',
    '../_base_/schedules/pretrain.py',
    '../_base_/default_runtime.py',
]

model = dict(backbone=dict(img_size=_base_.image_size))

# The most that suits a GPU of 80 GB. docs/gpus.md has the sizes for smaller ones.
train_dataloader = dict(batch_size=128)
