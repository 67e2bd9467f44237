# Flickr30k Entities in MDETR's files, with MMDetection's folder layout. The "separateGT" files have
# one box for each object of a phrase, and a prediction may match any of them.
data_root = 'data/flickr30k_entities'
image_size = 384

load, pack = dict(type='LoadPhoto'), dict(type='PackGroundingInputs')
stretch = dict(type='StretchImage', size=image_size)
crop = dict(type='CropAroundTargets', prob=0.5, max_trim=0.1)
train_pipeline = [load, crop, dict(type='FlipWithText', prob=0.5), dict(stretch, quick=True), pack]
files = dict(type='GroundingDataset', data_root=data_root, data_prefix='flickr30k_images')
held_out = dict(files, test_mode=True, pipeline=[load, stretch, pack])

train_dataloader = dict(
    batch_size=32,
    num_workers=8,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(files, ann_file='final_flickr_separateGT_train.json', pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=32,
    num_workers=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(held_out, ann_file='final_flickr_separateGT_val.json'),
)
test_dataloader = dict(
    val_dataloader, dataset=dict(held_out, ann_file='final_flickr_separateGT_test.json')
)
val_evaluator = dict(type='GroundingMetric')
test_evaluator = val_evaluator
