# Train a tiny VLC from random weights to find zero, one or many shapes.
# `vlc-mm quickstart` generates the scenes.
_base_ = '../_base_/tiny_scenes.py'

image_size = 64  # Shapes that nearly touch need a finer map than the quick start's.
load_from = None

model = dict(
    _base_.tiny,
    type='VLCGrounding',
    backbone=dict(
        _base_.backbone, arch=dict(width=96, depth=4, heads=6, mlp_width=192), img_size=image_size
    ),
    # With the Dice loss, it is much slower to learn a shape's kind and size.
    head=dict(step=2, scale=7.0, learn_scale=True),
)

load, pack = dict(type='LoadPhoto'), dict(type='PackGroundingInputs')
stretch = dict(type='StretchImage', size=image_size)
scenes = dict(_base_.scenes, type='GroundingDataset', ann_file='refcoco/grefs(unc).json')
held_out = dict(scenes, test_mode=True, pipeline=[load, stretch, pack])
train_dataloader = dict(
    dataset=dict(scenes, split='train', pipeline=[load, dict(type='FlipWithText'), stretch, pack])
)
val_dataloader = dict(dataset=dict(held_out, split='val'))
test_dataloader = dict(dataset=dict(held_out, split='testA'))
val_evaluator = dict(type='GroundingMetric')
test_evaluator = val_evaluator

train_cfg = dict(global_batch_size=24, max_iters=16_000, val_interval=4000)
optim_wrapper = dict(dtype='auto', clip_grad=dict(max_norm=1.0))
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
