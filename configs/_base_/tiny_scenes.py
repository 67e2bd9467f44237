# The settings that the tiny fine-tuning configs share.
# Run `vlc-mm quickstart` first. It generates the scenes and the pretrained model.
_base_ = ['./schedules/finetune.py', './default_runtime.py']

data_root = 'work_dirs/quickstart/data'
image_size = 48
load_from = 'work_dirs/quickstart/pretrain.pth'

backbone = dict(type='VLCEncoder', arch='tiny', img_size=image_size, patch_size=8, vocab_size=32)
tiny = dict(backbone=backbone, tokenizer=f'{data_root}/vocab.txt')
scenes = dict(data_root=data_root, data_prefix='train2014')
steps = [dict(type='LoadPhoto'), dict(type='StretchImage', size=image_size)]

# MMPretrain's tools would ask for persistent workers even where there are none.
no_workers = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(
    no_workers, batch_size=32, sampler=dict(type='DefaultSampler', shuffle=True)
)
val_dataloader = dict(
    no_workers, batch_size=100, sampler=dict(type='DefaultSampler', shuffle=False)
)
test_dataloader = dict(val_dataloader)

train_cfg = dict(global_batch_size=32, max_epochs=None, max_iters=2000, val_interval=10_000)
optim_wrapper = dict(
    dtype='float32',
    optimizer=dict(lr=2e-3),
    constructor='DefaultOptimWrapperConstructor',
    paramwise_cfg=None,
)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
default_hooks = dict(logger=dict(interval=100))
