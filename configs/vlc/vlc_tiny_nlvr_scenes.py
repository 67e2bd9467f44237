# Fine-tune the tiny VLC to decide whether a sentence is true of two images.
# Run `vlc-mm quickstart` first. It generates the scenes and the pretrained model.
_base_ = '../_base_/tiny_scenes.py'

model = dict(_base_.tiny, type='VLCNLVR', second_type=True)
train_cfg = dict(global_batch_size=16, max_iters=3000)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])

pipeline = [
    dict(type='ApplyToList', scatter_key='img_path', collate_keys=['img'], transforms=_base_.steps),
    dict(type='PackInputs', algorithm_keys=['text'], meta_keys=['img_path', 'identifier']),
]
data = dict(_base_.scenes, type='NLVRDataset', pipeline=pipeline)
train_dataloader = dict(dataset=dict(data, ann_file='annotations/statements_train.jsonl'))
val_dataloader = dict(
    dataset=dict(data, ann_file='annotations/statements_val.jsonl', test_mode=True)
)
test_dataloader = dict(
    dataset=dict(data, ann_file='annotations/statements_testA.jsonl', test_mode=True)
)
val_evaluator = dict(type='NLVRMetric')
test_evaluator = val_evaluator
