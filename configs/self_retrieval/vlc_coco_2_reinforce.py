# Stage 2 of 2 on COCO, with a VLC retriever: fine-tune the decoder with both rewards.
_base_ = './vlc_coco_1_mle.py'

previous_stage = 'vlc_mm::self_retrieval/vlc_coco_1_mle.py'
model = dict(stage='reinforce', reward=dict(alpha=1.0, pool_size=64))
train_dataloader = dict(dataset=dict(unlabelled='unlabeled2017'))
train_cfg = dict(global_batch_size=64)
optim_wrapper = dict(optimizer=dict(lr=5e-5))
