# Stage 4 on your own captions: fine-tune the decoder with the CIDEr and self-retrieval rewards.
_base_ = './resnet18_small_3_mle.py'

previous_stage = 'vlc_mm::self_retrieval/resnet18_small_3_mle.py'
model = dict(stage='reinforce', reward=dict(pool_size=32, samples=2))
train_dataloader = dict(dataset=dict(unlabelled='unlabelled'))
train_cfg = dict(global_batch_size=16, max_epochs=8, val_interval=0.125)
default_hooks = dict(checkpoint=dict(save_best='CIDEr', rule='greater', prefer_best=True))
optim_wrapper = dict(optimizer=dict(lr=5e-5))
