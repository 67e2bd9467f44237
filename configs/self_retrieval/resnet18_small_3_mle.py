_base_ = './resnet18_small_2_retrieval_whole.py'

previous_stage = 'vlc_mm::self_retrieval/resnet18_small_2_retrieval_whole.py'
model = dict(stage='mle')
train_cfg = dict(global_batch_size=16, max_epochs=25)
optim_wrapper = dict(optimizer=dict(lr=2e-3))

val_evaluator = [dict(type='CaptionMetric'), dict(type='SelfRetrievalMetric')]
test_evaluator = [dict(type='CaptionMetric', submission='captions.json'), val_evaluator[1]]
