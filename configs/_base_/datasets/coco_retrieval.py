_base_ = './photo_steps.py'

data_root = 'data/coco'
files = dict(data_root=data_root, ann_file='dataset_coco.json')
pack = dict(type='PackInputs', algorithm_keys=['text', 'false_texts'])
gallery = dict(files, type='RetrievalDataset', pipeline=[*_base_.test_steps, pack])

train_dataloader = dict(
    batch_size=4,  # Each image makes 16 pairs.
    dataset=dict(
        files,
        type='ImageCaptionDataset',
        false_texts=15,
        exclude_held_out=False,  # The file's own splits keep the test photos apart.
        pipeline=[*_base_.train_steps, pack],
    ),
)
# `batch_size` is the images that a rank scores between two chances to save. Validation takes the
# first 250, since the cost grows with their square.
val_dataloader = dict(batch_size=2, dataset=dict(gallery, split='val', indices=250))
test_dataloader = dict(batch_size=2, dataset=dict(gallery, split='test'))
val_evaluator = dict(type='RetrievalMetric')
test_evaluator = val_evaluator
