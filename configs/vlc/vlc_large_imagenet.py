# Fine-tune VLC-Large for image classification on ImageNet.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = './vlc_base_imagenet.py'

model = dict(
    backbone=dict(
        arch='large', drop_path_rate=0.2, init_cfg=dict(checkpoint='facebook/vit-mae-large')
    ),
    head=dict(in_channels=1024),
)
train_dataloader = dict(batch_size=64)
train_cfg = dict(max_epochs=50)
optim_wrapper = dict(optimizer=dict(lr=4e-3), paramwise_cfg=dict(layer_decay_rate=0.75))
param_scheduler = dict(warmup=0.1)
