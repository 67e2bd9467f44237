# Pretrain VLC-Large on COCO captions in less GPU memory, with a sharded optimizer (ZeRO) and
# gradient checkpointing.
_base_ = './vlc_large_pretrain.py'

model = dict(backbone=dict(with_cp=True))
optim_wrapper = dict(optimizer=dict(type='ShardedAdamW'))
model_wrapper_cfg = dict(broadcast_buffers=False, gradient_as_bucket_view=True)
