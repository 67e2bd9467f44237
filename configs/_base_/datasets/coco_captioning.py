data_root = 'data/coco'
image_size = 224

# No augmentation, so that features can be cached.
pipeline = [
    dict(type='LoadPhoto'),
    dict(type='StretchImage', size=image_size),
    dict(type='PackInputs'),
]
images = dict(
    type='CaptioningDataset', data_root=data_root, ann_file='dataset_coco.json', pipeline=pipeline
)
scored = dict(images, test_mode=True, train_file=images['ann_file'])
in_order = dict(batch_size=64, num_workers=4, sampler=dict(type='DefaultSampler', shuffle=False))

# A sample is an image with all its captions.
train_dataloader = dict(
    batch_size=128, num_workers=8, sampler=dict(type='DefaultSampler', shuffle=True), dataset=images
)
val_dataloader = dict(in_order, dataset=dict(scored, split='val'))
test_dataloader = dict(in_order, dataset=dict(scored, split='test'))
