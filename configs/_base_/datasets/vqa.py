_base_ = './photo_steps.py'

data_root = 'data'
image_size = 480
pack = dict(type='PackQuestionInputs')
load = dict(type='LoadPhoto')
train_pipeline = [
    dict(load, min_side=image_size),
    dict(_base_.crop, scale=image_size),
    _base_.rand_augment,
    pack,
]
test_pipeline = [load, dict(type='StretchImage', size=image_size), pack]

questions = dict(type='VQADataset', data_root=data_root, data_prefix='coco')
train, val, test = (
    f'vqa/v2_OpenEnded_mscoco_{split}_questions.json'
    for split in ('train2014', 'val2014', 'test2015')
)
train_dataloader = dict(
    dataset=dict(
        questions,
        ann_file=[train, val],
        genome_file='vg/question_answers.json',
        hold_out=1000,
        pipeline=train_pipeline,
    )
)
val_dataloader = dict(
    dataset=dict(questions, ann_file=val, hold_out=1000, test_mode=True, pipeline=test_pipeline)
)
# The server wants all of test2015, also for a score on test-dev.
test_dataloader = dict(
    dataset=dict(questions, ann_file=test, test_mode=True, pipeline=test_pipeline)
)
val_evaluator = dict(type='VQAMetric')
test_evaluator = dict(type='VQAMetric', submission='vqa_submission.json')
