# Each rank keeps its own share of AdamW's moments (PyTorch's ZeRO), and recomputes activations.
_base_ = './vlc_large_pretrain.py'

model = dict(backbone=dict(with_cp=True))
optim_wrapper = dict(optimizer=dict(type='ShardedAdamW'))
model_wrapper_cfg = dict(broadcast_buffers=False, gradient_as_bucket_view=True)
