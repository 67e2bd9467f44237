_base_ = './photo_steps.py'

data_root = 'data/nlvr2'
both = dict(type='ApplyToList', scatter_key='img_path', collate_keys=['img'])
pack = dict(type='PackInputs', algorithm_keys=['text'], meta_keys=['img_path', 'identifier'])
pairs = dict(type='NLVRDataset', data_root=data_root)
scored = dict(pairs, test_mode=True, pipeline=[dict(both, transforms=_base_.test_steps), pack])

train_dataloader = dict(
    batch_size=16,
    dataset=dict(
        pairs, ann_file='train.json', pipeline=[dict(both, transforms=_base_.train_steps), pack]
    ),
)
val_dataloader = dict(dataset=dict(scored, ann_file='dev.json'))
test_dataloader = dict(dataset=dict(scored, ann_file='test1.json'))
val_evaluator = dict(type='NLVRMetric')
test_evaluator = dict(type='NLVRMetric', submission='nlvr2_submission.csv')
