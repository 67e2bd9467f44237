data_root = 'data/coco'
image_size = 384

# The paper names no augmentation for grounding; both steps are ours.
train_pipeline = [
    dict(type='LoadPhoto'),
    dict(type='CropAroundTargets', prob=0.5, max_trim=0.1),
    dict(type='FlipWithText', prob=0.5),
    dict(type='StretchImage', size=image_size, quick=True),
    dict(type='PackGroundingInputs'),
]
test_pipeline = [
    dict(type='LoadPhoto'),
    dict(type='StretchImage', size=image_size),
    dict(type='PackGroundingInputs'),
]

train_dataloader = dict(
    batch_size=32,
    num_workers=8,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(
        type='RefCOCOGrounding',
        data_root=data_root,
        exclude_held_out=True,  # False gives the paper's plain union of the training sets.
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=32,
    num_workers=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='RefCOCOGrounding',
        data_root=data_root,
        splits=['refcoco_val', 'refcoco+_val', 'refcocog_val'],
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
# With no `splits`, the test covers all eight held-out splits.
test_dataloader = {**val_dataloader, 'dataset': {**val_dataloader['dataset'], 'splits': None}}
val_evaluator = dict(type='GroundingMetric')
test_evaluator = val_evaluator
