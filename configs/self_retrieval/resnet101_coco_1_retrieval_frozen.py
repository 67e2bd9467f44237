# Stage 1 on COCO: train the retriever with a frozen ResNet-101.
# Both retrieval stages take their margin, batch size, learning rates and gradient clipping from
# VSE++.
_base_ = ['../_base_/datasets/coco_captioning.py', '../_base_/default_runtime.py']

model = dict(
    type='SelfRetrievalCaptioner',
    stage='retrieval_frozen',
    image_encoder=dict(type='ResNetFeatures', depth=101, pretrained='resnet101_8xb32_in1k'),
    retriever=dict(type='GRURetriever', width=1024),
    decoder=dict(type='TopDownDecoder', width=512),
    margin=0.2,
    all_negatives_until=0.1,
)
default_hooks = dict(
    captioning=dict(type='CaptioningHook', rare_count=5, feature_cache='../caption_features')
)

train_cfg = dict(type='UpdateTrainLoop', global_batch_size=128, max_epochs=30, val_interval=2000)
val_cfg = dict()
test_cfg = dict()
val_evaluator = [dict(type='SelfRetrievalMetric')]
test_evaluator = val_evaluator

optim_wrapper = dict(
    type='MixedPrecisionOptimWrapper',
    dtype='auto',
    optimizer=dict(type='FusedAdamW', lr=2e-4, weight_decay=0.0),
    clip_grad=dict(max_norm=2.0),
)
param_scheduler = dict(type='WarmupLinearLR', warmup=0.02, by_epoch=False)
