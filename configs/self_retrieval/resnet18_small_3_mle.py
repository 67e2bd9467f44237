# Stage 3 on your own captions: train the caption decoder by maximum likelihood.
_base_ = './resnet18_small_2_retrieval_whole.py'

previous_stage = 'vlc_mm::self_retrieval/resnet18_small_2_retrieval_whole.py'
model = dict(stage='mle', scheduled_sampling=0.05, decoder=dict(drop_rate=0.2))
train_cfg = dict(global_batch_size=8, max_epochs=30)
# At the words' rate, the projected features grow until they saturate the LSTMs.
slow = {'decoder.values': dict(lr_mult=0.03)}
optim_wrapper = dict(optimizer=dict(lr=3e-3), paramwise_cfg=dict(custom_keys=slow))

val_evaluator = [dict(type='CaptionMetric'), dict(type='SelfRetrievalMetric')]
test_evaluator = [dict(type='CaptionMetric', submission='captions.json'), val_evaluator[1]]
