# Pretrain a tiny VLC, as the first stage of the quick start.
# `vlc-mm quickstart` generates the scenes.
_base_ = './vlc_base_pretrain.py'

data_root = 'work_dirs/quickstart/data'
image_size = 48

model = dict(
    backbone=dict(arch='tiny', img_size=image_size, patch_size=8, vocab_size=32),
    tokenizer=f'{data_root}/vocab.txt',
    # Masking more, and sharing a pass, both make the most of a short run.
    mlm_head=dict(mask_ratio=0.3),
    shared_pass=True,
    mim_head=dict(width=32, depth=1, heads=2),
    init_cfg=None,
)

scenes = dict(
    data_root=data_root,
    data_prefix='train2014',
    pipeline=[dict(type='LoadPhoto'), dict(type='StretchImage', size=image_size), _base_.pack],
)
# MMPretrain's tools would ask for persistent workers even where there are none.
no_workers = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(
    no_workers, batch_size=32, dataset=dict(ann_file='annotations/captions_train.json', **scenes)
)
val_dataloader = dict(no_workers, dataset=dict(ann_file='annotations/captions_val.json', **scenes))
test_dataloader = dict(
    no_workers, dataset=dict(ann_file='annotations/captions_testA.json', **scenes)
)

train_cfg = dict(global_batch_size=16, max_iters=2400, val_interval=2400)
optim_wrapper = dict(dtype='float32', optimizer=dict(lr=2e-3), paramwise_cfg=None)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
default_hooks = dict(logger=dict(interval=100))
