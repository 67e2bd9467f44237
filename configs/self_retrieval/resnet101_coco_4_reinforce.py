# Stage 4 on COCO: fine-tune the decoder with the CIDEr and self-retrieval rewards.
_base_ = './resnet101_coco_3_mle.py'

previous_stage = 'vlc_mm::self_retrieval/resnet101_coco_3_mle.py'
model = dict(stage='reinforce', reward=dict(alpha=1.0, pool_size=64, baseline='greedy'))
default_hooks = dict(captioning=dict(negative_ranks=(100, 1000)))
# Each sample brings one unlabelled image. None trains on the labelled images alone.
train_dataloader = dict(dataset=dict(unlabelled='unlabeled2017'))
train_cfg = dict(global_batch_size=64)
optim_wrapper = dict(optimizer=dict(lr=5e-5))
