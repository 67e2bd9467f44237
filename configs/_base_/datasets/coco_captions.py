data_root = 'data/coco'
image_size = 384

# The paper names RandAugment without its settings: 2 operations at magnitude 9 of 30 are ViLT's.
# Operations that change hues are left out, because captions name colours.
rand_augment = dict(
    type='RandAugment',
    policies=[
        dict(type='AutoContrast'),
        dict(type='Equalize'),
        dict(type='Rotate', magnitude_range=(0, 30)),
        dict(type='Contrast', magnitude_range=(0, 0.9)),
        dict(type='Brightness', magnitude_range=(0, 0.9)),
        dict(type='Sharpness', magnitude_range=(0, 0.9)),
        dict(type='Shear', magnitude_range=(0, 0.3), direction='horizontal'),
        dict(type='Shear', magnitude_range=(0, 0.3), direction='vertical'),
        dict(type='Translate', magnitude_range=(0, 0.3), direction='horizontal'),
        dict(type='Translate', magnitude_range=(0, 0.3), direction='vertical'),
    ],
    num_policies=2,
    magnitude_level=9,
    total_level=30,
    hparams=dict(pad_val=[104, 116, 124], interpolation='bicubic'),
)
resize = dict(type='ResizeEdge', scale=image_size, backend='pillow', interpolation='bicubic')
pack = dict(type='PackInputs', algorithm_keys=['text', 'false_text'])
train_pipeline = [
    dict(type='LoadPhoto'),
    resize,
    dict(type='RandomCrop', crop_size=image_size),
    rand_augment,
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
