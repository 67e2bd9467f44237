# How the authors' released code prepares images for fine-tuning. Images are not flipped.
_base_ = './rand_augment.py'

image_size = 384
crop = dict(
    type='QuickRandomResizedCrop',
    crop_ratio_range=(0.9, 1.0),
    backend='pillow',
    interpolation='bicubic',
)
train_steps = [
    dict(type='LoadPhoto', min_side=image_size),
    dict(crop, scale=image_size),
    _base_.rand_augment,
]
test_steps = [dict(type='LoadPhoto'), dict(type='StretchImage', size=image_size)]

train_dataloader = dict(
    batch_size=32, num_workers=8, sampler=dict(type='DefaultSampler', shuffle=True)
)
val_dataloader = dict(
    batch_size=32, num_workers=4, sampler=dict(type='DefaultSampler', shuffle=False)
)
test_dataloader = dict(val_dataloader)
