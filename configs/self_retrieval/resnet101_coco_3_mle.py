# Stage 3 on COCO: train the caption decoder by maximum likelihood.
# The paper's summary gives no lengths or learning rates for the captioning stages, so we chose
# them.
_base_ = './resnet101_coco_2_retrieval_whole.py'

previous_stage = 'vlc_mm::self_retrieval/resnet101_coco_2_retrieval_whole.py'
model = dict(stage='mle', scheduled_sampling=0.25)
train_dataloader = dict(dataset=dict(pipeline=_base_.pipeline))  # It names the feature cache.
train_cfg = dict(global_batch_size=32, max_epochs=30, val_interval=5000)
optim_wrapper = dict(optimizer=dict(lr=5e-4))

val_evaluator = [dict(type='CaptionMetric'), dict(type='SelfRetrievalMetric')]
test_evaluator = [
    dict(type='CaptionMetric', submission='captions.json', java_scores=['METEOR']),
    dict(type='SelfRetrievalMetric'),
]
