# gRefCOCO as its authors publish it: grefcoco/ contains grefs(unc).json and instances.json.
data_root = 'data/coco'
image_size = 384

load, pack = dict(type='LoadPhoto'), dict(type='PackGroundingInputs')
stretch = dict(type='StretchImage', size=image_size)
crop = dict(type='CropAroundTargets', prob=0.5, max_trim=0.1)
train_pipeline = [load, crop, dict(type='FlipWithText', prob=0.5), dict(stretch, quick=True), pack]
files = dict(
    type='GroundingDataset',
    data_root=data_root,
    ann_file='grefcoco/grefs(unc).json',
    data_prefix='train2014',
)
held_out = dict(files, test_mode=True, pipeline=[load, stretch, pack])

train_dataloader = dict(
    batch_size=32,
    num_workers=8,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(files, split='train', pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=32,
    num_workers=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(held_out, split='val'),
)
test_dataloader = dict(val_dataloader, dataset=dict(held_out, split=['val', 'testA', 'testB']))
val_evaluator = dict(type='GroundingMetric')
test_evaluator = val_evaluator
