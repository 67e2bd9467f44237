# Phrases for no shape, one or several. `vlc-mm quickstart` draws the scenes and pretrains.
_base_ = '../_base_/tiny_scenes.py'

image_size = 64  # Shapes that nearly touch need a finer map than the quick start's.

model = dict(
    _base_.tiny,
    type='VLCGrounding',
    backbone=dict(_base_.backbone, img_size=image_size),
    head=dict(step=2, scale=7.0, learn_scale=True, dice_weight=1.0, valley=0.9),
)

scenes = dict(
    _base_.scenes,
    type='GroundingDataset',
    ann_file='refcoco/grefs(unc).json',
    pipeline=[
        dict(type='LoadPhoto'),
        dict(type='StretchImage', size=image_size),
        dict(type='PackGroundingInputs'),
    ],
)
train_dataloader = dict(dataset=dict(scenes, split='train'))
val_dataloader = dict(dataset=dict(scenes, split='val', test_mode=True))
test_dataloader = dict(dataset=dict(scenes, split='testA', test_mode=True))
val_evaluator = dict(type='GroundingMetric')
test_evaluator = val_evaluator

train_cfg = dict(global_batch_size=24, max_iters=4000)
optim_wrapper = dict(optimizer=dict(lr=3e-3))
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
