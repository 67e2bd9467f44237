# Stage 2 on your own captions: train the retriever together with the ResNet-18.
_base_ = './resnet18_small_1_retrieval_frozen.py'

previous_stage = 'vlc_mm::self_retrieval/resnet18_small_1_retrieval_frozen.py'
model = dict(stage='retrieval_whole', image_encoder=dict(pretrained=None), all_negatives_until=0)
train_cfg = dict(max_epochs=2)
optim_wrapper = dict(optimizer=dict(lr=1e-5))
