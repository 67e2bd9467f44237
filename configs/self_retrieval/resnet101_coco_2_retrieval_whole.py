_base_ = './resnet101_coco_1_retrieval_frozen.py'

previous_stage = 'vlc_mm::self_retrieval/resnet101_coco_1_retrieval_frozen.py'
model = dict(stage='retrieval_whole', image_encoder=dict(pretrained=None), all_negatives_until=0)
train_cfg = dict(max_epochs=15)
optim_wrapper = dict(optimizer=dict(lr=2e-5))
