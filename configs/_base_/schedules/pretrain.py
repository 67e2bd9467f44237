train_cfg = dict(
    type='UpdateTrainLoop', global_batch_size=4096, max_iters=200_000, val_interval=5000
)
val_cfg = dict()
test_cfg = dict()

optim_wrapper = dict(
    type='MixedPrecisionOptimWrapper',
    dtype='auto',
    # The betas, and no decay on biases and norms, come from the authors' release.
    optimizer=dict(type='FusedAdamW', lr=1e-4, weight_decay=0.01, betas=(0.9, 0.98)),
    paramwise_cfg=dict(flat_decay_mult=0.0),
)
param_scheduler = dict(type='WarmupLinearLR', warmup=0.1, by_epoch=False)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
