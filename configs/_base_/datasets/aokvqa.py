_base_ = './photo_steps.py'

data_root = 'data/coco'
pack = dict(type='PackQuestionInputs')
questions = dict(type='VQADataset', data_root=data_root)
scored = dict(questions, test_mode=True, pipeline=[*_base_.test_steps, pack])

train_dataloader = dict(
    dataset=dict(questions, ann_file='aokvqa_v1p0_train.json', pipeline=[*_base_.train_steps, pack])
)
val_dataloader = dict(dataset=dict(scored, ann_file='aokvqa_v1p0_val.json'))
test_dataloader = dict(dataset=dict(scored, ann_file='aokvqa_v1p0_test.json'))
val_evaluator = dict(type='AOKVQAMetric')
test_evaluator = dict(type='AOKVQAMetric', submission='aokvqa_submission.json')
