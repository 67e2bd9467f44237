# Start here for grounding: train three small blocks on top of frozen SigLIP.
# The data is your own `train.jsonl` and `val.jsonl`. This backbone is not in the paper.
# The settings were chosen on held-out training images. See docs/results.md.
_base_ = ['../_base_/datasets/own_grounding.py', '../_base_/default_runtime.py']

model = dict(
    type='VLCGrounding',
    backbone=dict(
        type='SigLIPEncoder',
        img_size=_base_.image_size,
        frozen=True,
        drop_rate=0.25,
        drop_path_rate=0.1,
    ),
    head=dict(scale=7.0, learn_scale=True, dice_weight=1.0),
    # It brings the tokenizer too.
    init_cfg=dict(type='Pretrained', checkpoint='google/siglip-base-patch16-224'),
)

train_cfg = dict(type='UpdateTrainLoop', global_batch_size=16, max_epochs=12, val_interval=0.1)
val_cfg = dict()
test_cfg = dict()
optim_wrapper = dict(
    type='MixedPrecisionOptimWrapper',
    dtype='auto',
    optimizer=dict(type='FusedAdamW', lr=2e-3, weight_decay=0.2, betas=(0.9, 0.98)),
    clip_grad=dict(max_norm=1.0),
    paramwise_cfg=dict(flat_decay_mult=0.0, custom_keys={'towers': dict(lr_mult=0.005)}),
)
param_scheduler = dict(type='WarmupLinearLR', warmup=0.05, by_epoch=False)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
default_hooks = dict(
    stem_cache=dict(type='StemCacheHook', folder='stem_features'),
    logger=dict(interval=50),
    checkpoint=dict(save_best='box_accuracy', prefer_best=True),
    visualization=dict(type='GroundingVisualizationHook'),
)
