# Stage 1 on your own captions: train the retriever with a frozen ResNet-18.
# The data folder contains `train.csv`, `val.csv`, `images/` and `unlabelled/`.
_base_ = './resnet101_coco_1_retrieval_frozen.py'

data_root = 'data/captions'

model = dict(
    image_encoder=dict(depth=18, pretrained='timm/resnet18.a1_in1k'),
    retriever=dict(width=512),
    decoder=dict(width=256),
    vocab_size=4096,
    all_negatives_until=0.5,
)
files = dict(data_root=data_root, data_prefix='images')
train_dataloader = dict(dataset=dict(files, ann_file='train.csv'))
val_dataloader = dict(dataset=dict(files, ann_file='val.csv', split=None, train_file='train.csv'))
test_dataloader = val_dataloader
train_cfg = dict(global_batch_size=32, max_epochs=16)
optim_wrapper = dict(optimizer=dict(lr=5e-4))
