# COCO, Visual Genome, Conceptual Captions and SBU. docs/tutorials/slurm.md shows the folder layout.
_base_ = './coco_captions.py'

data_root = 'data'
corpus = dict(type='ImageCaptionDataset', data_root=data_root, pipeline=_base_.train_pipeline)
coco = dict(ann_file='coco/dataset_coco.json', data_prefix='coco')
corpora = [
    dict(corpus, **coco),
    # The paper keeps 769K of the 5.4M phrases without saying which: 8 a photo is about as many.
    dict(corpus, ann_file='vg/region_descriptions.json', data_prefix='vg', texts_per_image=8),
    dict(corpus, ann_file='cc3m'),
    dict(corpus, ann_file='sbu'),
]

train_dataloader = dict(dataset=dict(_delete_=True, type='ConcatDataset', datasets=corpora))
val_dataloader = dict(dataset=dict(data_root=data_root, split='val', **coco))
test_dataloader = dict(dataset=dict(data_root=data_root, split='test', **coco))
