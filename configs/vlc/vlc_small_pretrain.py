# Pretrain a small VLC on your own captions, starting from random weights.
# It is small enough for a CPU. The data is `train.csv` and `val.csv`.
_base_ = './vlc_base_pretrain.py'

data_root = 'data/captions'
image_size = 64

model = dict(
    backbone=dict(
        arch=dict(_delete_=True, width=128, depth=4, heads=4, mlp_width=256),
        img_size=image_size,
        patch_size=8,
        fusion_depth=2,
    ),
    mim_head=dict(width=32, depth=1, heads=2),
    # With the paper's one caption an image, ITM takes far longer to leave chance.
    negatives=1,
    stem_contrastive_head=dict(width=64, temperature=0.15),
    shared_pass=True,
    init_cfg=None,
)

load, stretch = dict(type='LoadPhoto'), dict(type='StretchImage', size=image_size)
own = dict(data_root=data_root, data_prefix='')
train_dataloader = dict(
    batch_size=32,
    num_workers=2,
    dataset=dict(
        own, ann_file='train.csv', pipeline=[load, dict(type='FlipWithText'), stretch, _base_.pack]
    ),
)
val_dataloader = dict(
    num_workers=2, dataset=dict(own, ann_file='val.csv', pipeline=[load, stretch, _base_.pack])
)
test_dataloader = val_dataloader

train_cfg = dict(global_batch_size=32, max_iters=4000, val_interval=0.125)
optim_wrapper = dict(optimizer=dict(lr=1e-3, weight_decay=0.05), clip_grad=dict(max_norm=1.0))
param_scheduler = dict(warmup=0.03)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
default_hooks = dict(
    logger=dict(interval=100), checkpoint=dict(save_best='mlm_loss', prefer_best=True)
)
