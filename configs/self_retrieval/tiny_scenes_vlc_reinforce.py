# Stage 3 of 3, with a VLC retriever: fine-tune the decoder with both rewards.
_base_ = './tiny_scenes_vlc_2_mle.py'

previous_stage = 'vlc_mm::self_retrieval/tiny_scenes_vlc_2_mle.py'
model = dict(stage='reinforce', reward=dict(pool_size=32))
train_dataloader = dict(dataset=dict(unlabelled='unlabelled'))
train_cfg = dict(global_batch_size=32, max_epochs=8)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
