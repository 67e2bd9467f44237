data_root = 'data/kilogram'
image_size = 384

test_pipeline = [
    dict(type='LoadPhoto'),
    dict(type='StretchImage', size=image_size),
    dict(
        type='PackInputs',
        algorithm_keys=['text'],
        meta_keys=['img_path', 'group', 'place', 'subset'],
    ),
]
test_dataloader = dict(
    batch_size=40,
    num_workers=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(type='KiloGramDataset', data_root=data_root, pipeline=test_pipeline),
)
test_evaluator = dict(type='KiloGramMetric')
test_cfg = dict()
