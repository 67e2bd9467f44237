# Fine-tune VLC-Base for image classification on ImageNet.
# The paper gives only the image size. The other settings are MAE's recipe for fine-tuning.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = ['../_base_/datasets/imagenet.py', '../_base_/default_runtime.py']

model = dict(
    type='ImageClassifier',
    data_preprocessor=dict(
        num_classes=1000, mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True
    ),
    backbone=dict(
        type='VLCBackbone',
        arch='base',
        img_size=_base_.image_size,
        drop_path_rate=0.1,
        # Used only where no `load_from` is given.
        init_cfg=dict(type='Pretrained', checkpoint='facebook/vit-mae-base'),
    ),
    head=dict(
        type='LinearClsHead',
        num_classes=1000,
        in_channels=768,
        loss=dict(type='LabelSmoothLoss', label_smooth_val=0.1, mode='original'),
        init_cfg=dict(type='TruncNormal', layer='Linear', std=2e-5),
    ),
    train_cfg=dict(augments=[dict(type='Mixup', alpha=0.8), dict(type='CutMix', alpha=1.0)]),
)

train_cfg = dict(type='UpdateTrainLoop', global_batch_size=1024, max_epochs=100, val_interval=5000)
val_cfg = dict()
test_cfg = dict()
optim_wrapper = dict(
    type='MixedPrecisionOptimWrapper',
    dtype='auto',
    optimizer=dict(type='FusedAdamW', lr=2e-3, weight_decay=0.05),
    constructor='LearningRateDecayOptimWrapperConstructor',
    paramwise_cfg=dict(layer_decay_rate=0.65, flat_decay_mult=0.0),
)
param_scheduler = dict(type='WarmupCosineLR', warmup=0.05, by_epoch=False)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])

# This batch size is for a GPU with 80 GB. docs/gpus.md gives the sizes for smaller GPUs.
train_dataloader = dict(batch_size=256)
