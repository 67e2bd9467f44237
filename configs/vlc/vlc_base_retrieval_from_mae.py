# Train VLC-Base for retrieval on your own captions, starting from MAE, with no caption pretraining.
_base_ = './vlc_base_retrieval_coco.py'

data_root = 'data/captions'

# The contrastive loss learns from every pair in a batch, which an untrained ITM head cannot.
model = dict(
    backbone=dict(embedding='release', text_drop_rate=0.0),
    negatives=1,
    itm_head=dict(loss_weight=0.5),
    contrastive_head=dict(width=256, temperature=0.3),
    add_similarity=True,
)

files = dict(data_root=data_root, data_prefix='images')
train_dataloader = dict(
    batch_size=16,
    dataset=dict(
        files, ann_file='train.csv', false_texts=1, pipeline=[*_base_.test_steps, _base_.pack]
    ),
)
val_dataloader = dict(dataset=dict(files, ann_file='val.csv', split=None))
test_dataloader = dict(dataset=dict(files, ann_file='val.csv', split=None))

# A validation scores every image against every caption, so there are few.
train_cfg = dict(global_batch_size=16, max_epochs=2, val_interval=0.25)
default_hooks = dict(checkpoint=dict(save_best='mean_recall', prefer_best=True))
# New weights get a higher learning rate, instead of layer decay's lowest.
optim_wrapper = dict(
    optimizer=dict(lr=2e-5),
    clip_grad=dict(max_norm=1.0),
    constructor='DefaultOptimWrapperConstructor',
    paramwise_cfg=dict(
        _delete_=True,
        flat_decay_mult=0.0,
        custom_keys={'text_embed.words': dict(lr_mult=50.0), '_head.': dict(lr_mult=50.0)},
    ),
)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
