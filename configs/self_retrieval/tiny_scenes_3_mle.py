# Stage 3 on synthetic scenes: train the caption decoder by maximum likelihood.
_base_ = './tiny_scenes_2_retrieval_whole.py'

previous_stage = 'vlc_mm::self_retrieval/tiny_scenes_2_retrieval_whole.py'
model = dict(stage='mle')
train_cfg = dict(global_batch_size=16, max_epochs=5)
optim_wrapper = dict(optimizer=dict(lr=5e-3))

val_evaluator = [dict(type='CaptionMetric'), dict(type='SelfRetrievalMetric')]
test_evaluator = val_evaluator
