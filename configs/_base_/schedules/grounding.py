# The paper gives the epochs and the learning rate. The batch size, warm-up, betas, weight decay and
# layer decay come from the authors' released code for VQA and retrieval.
train_cfg = dict(type='UpdateTrainLoop', global_batch_size=256, max_epochs=50, val_interval=2000)
val_cfg = dict()
test_cfg = dict()

optim_wrapper = dict(
    type='MixedPrecisionOptimWrapper',
    dtype='auto',
    optimizer=dict(type='FusedAdamW', lr=5e-4, weight_decay=0.01, betas=(0.9, 0.98)),
    constructor='LearningRateDecayOptimWrapperConstructor',
    paramwise_cfg=dict(layer_decay_rate=0.5, flat_decay_mult=0.0),
)
param_scheduler = dict(type='WarmupLinearLR', warmup=0.1, by_epoch=False)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
