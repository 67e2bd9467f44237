# Fine-tune the tiny VLC for grounding, as the second stage of the quick start.
# `vlc-mm quickstart` generates the scenes.
_base_ = './vlc_base_grounding_refcoco.py'

data_root = 'work_dirs/quickstart/data'
image_size = 48
load_from = 'work_dirs/quickstart/pretrain.pth'

model = dict(
    backbone=dict(arch='tiny', img_size=image_size, patch_size=8, vocab_size=32),
    tokenizer=f'{data_root}/vocab.txt',
    head=dict(step=2, scale=7.0, learn_scale=True, dice_weight=1.0),
    init_cfg=None,
)

scenes = dict(
    data_root=data_root,
    pipeline=[
        dict(type='LoadPhoto'),
        dict(type='StretchImage', size=image_size),
        dict(type='PackGroundingInputs'),
    ],
)
# MMPretrain's tools would ask for persistent workers even where there are none.
no_workers = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(no_workers, batch_size=32, dataset=dict(splits='refcoco_train', **scenes))
val_dataloader = dict(no_workers, dataset=dict(splits='refcoco_val', **scenes))
test_dataloader = dict(no_workers, dataset=dict(splits='refcoco_testA', **scenes))

train_cfg = dict(global_batch_size=24, max_epochs=None, max_iters=3500, val_interval=3500)
optim_wrapper = dict(
    dtype='float32',
    optimizer=dict(lr=3e-3),
    constructor='DefaultOptimWrapperConstructor',
    paramwise_cfg=None,
)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
default_hooks = dict(logger=dict(interval=100))
