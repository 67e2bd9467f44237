# Train all of VLC-Base for grounding, starting from MAE, with no caption pretraining.
# The data is your own `train.jsonl` and `val.jsonl`.
# The settings were chosen on held-out training images. See docs/results.md.
_base_ = './vlc_base_grounding_refcoco.py'

data_root = 'data/grounding'

# The paper's fresh LayerNorm would disturb MAE's features, and so short a run cannot repair them.
model = dict(backbone=dict(embedding='release'))

# Few photos are soon memorised, so the crops are stronger.
train_pipeline = [
    dict(type='LoadPhoto'),
    dict(type='CropAroundTargets', prob=1.0, max_trim=0.3),
    *_base_.train_pipeline[2:],
]
own = dict(_delete_=True, type='GroundingDataset', data_root=data_root)
train_dataloader = dict(
    batch_size=32, dataset=dict(ann_file='train.jsonl', pipeline=train_pipeline, **own)
)
val_dataloader = dict(
    dataset=dict(ann_file='val.jsonl', test_mode=True, pipeline=_base_.test_pipeline, **own)
)
test_dataloader = val_dataloader

train_cfg = dict(global_batch_size=16, max_epochs=5, val_interval=0.1)
default_hooks = dict(checkpoint=dict(save_best='box_accuracy', prefer_best=True))
# The text embeddings are new, so they get a higher rate instead of layer decay's lowest.
optim_wrapper = dict(
    optimizer=dict(lr=1e-4),
    clip_grad=dict(max_norm=1.0),
    constructor='DefaultOptimWrapperConstructor',
    paramwise_cfg=dict(
        _delete_=True, flat_decay_mult=0.0, custom_keys={'text_embed': dict(lr_mult=10.0)}
    ),
)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
