# Stage 2 on COCO: train the retriever together with the ResNet-101.
_base_ = './resnet101_coco_1_retrieval_frozen.py'

previous_stage = 'vlc_mm::self_retrieval/resnet101_coco_1_retrieval_frozen.py'
model = dict(stage='retrieval_whole', image_encoder=dict(pretrained=None), all_negatives_until=0)
train_cfg = dict(max_epochs=15)
optim_wrapper = dict(optimizer=dict(lr=2e-5))

# Only this stage decodes its photos on every pass. The others read cached features.
quick_pipeline = [_base_.pipeline[0], dict(_base_.pipeline[1], quick=True), _base_.pipeline[2]]
train_dataloader = dict(dataset=dict(pipeline=quick_pipeline))
