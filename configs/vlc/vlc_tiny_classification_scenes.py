# Fine-tune the tiny VLC for image classification.
# Run `vlc-mm quickstart` first. It generates the scenes and the pretrained model.
_base_ = '../_base_/tiny_scenes.py'

model = dict(
    type='ImageClassifier',
    data_preprocessor=dict(
        mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True
    ),
    backbone=dict(_base_.backbone, type='VLCBackbone'),
    head=dict(type='LinearClsHead', num_classes=24, in_channels=64),
)

data = dict(_base_.scenes, type='CustomDataset', pipeline=[*_base_.steps, dict(type='PackInputs')])
train_dataloader = dict(dataset=dict(data, ann_file='annotations/classes_train.txt'))
val_dataloader = dict(dataset=dict(data, ann_file='annotations/classes_val.txt', test_mode=True))
test_dataloader = dict(dataset=dict(data, ann_file='annotations/classes_testA.txt', test_mode=True))
val_evaluator = dict(type='Accuracy', collect_device='gpu')
test_evaluator = val_evaluator
