_base_ = './rand_augment.py'

data_root = 'data/coco'
image_size = 384

resize = dict(type='ResizeEdge', scale=image_size, backend='pillow', interpolation='bicubic')
pack = dict(type='PackInputs', algorithm_keys=['text', 'false_text'])
train_pipeline = [
    dict(type='LoadPhoto', min_side=image_size),
    dict(resize, type='QuickResizeEdge'),
    dict(type='RandomCrop', crop_size=image_size),
    _base_.rand_augment,
    pack,
]
test_pipeline = [
    dict(type='LoadPhoto'),
    resize,
    dict(type='CenterCrop', crop_size=image_size),
    pack,
]

train_dataloader = dict(
    batch_size=32,
    num_workers=8,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(
        type='ImageCaptionDataset',
        data_root=data_root,
        ann_file='annotations/captions_train2017.json',
        data_prefix='train2017',
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=32,
    num_workers=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='ImageCaptionDataset',
        data_root=data_root,
        ann_file='annotations/captions_val2017.json',
        data_prefix='val2017',
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type='PretrainingMetric')
test_evaluator = val_evaluator
