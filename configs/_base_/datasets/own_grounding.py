# Your own grounding data: a folder with train.jsonl and val.jsonl, or with one annotation file (see
# "Splits" in docs/data.md). Flipping is the only augmentation, so that the features of a frozen
# backbone can be cached.
data_root = 'data/grounding'
image_size = 224

load, pack = dict(type='LoadPhoto'), dict(type='PackGroundingInputs')
stretch = dict(type='StretchImage', size=image_size)
own = dict(type='GroundingDataset', data_root=data_root)

train_dataloader = dict(
    batch_size=16,
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(
        own, ann_file='train.jsonl', pipeline=[load, dict(type='FlipWithText'), stretch, pack]
    ),
)
val_dataloader = dict(
    batch_size=16,
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(own, ann_file='val.jsonl', test_mode=True, pipeline=[load, stretch, pack]),
)
test_dataloader = val_dataloader
val_evaluator = dict(type='GroundingMetric')
test_evaluator = val_evaluator
