_base_ = './resnet18_small_3_mle.py'

previous_stage = 'vlc_mm::self_retrieval/resnet18_small_3_mle.py'
model = dict(stage='reinforce', reward=dict(pool_size=32, samples=3, baseline='others'))
train_dataloader = dict(dataset=dict(unlabelled='unlabelled'))
train_cfg = dict(max_epochs=10)
optim_wrapper = dict(optimizer=dict(lr=1e-4))
