# Fine-tune the tiny VLC for visual question answering.
# Run `vlc-mm quickstart` first. It generates the scenes and the pretrained model.
_base_ = '../_base_/tiny_scenes.py'

model = dict(_base_.tiny, type='VLCVQA', vqa_head=dict(num_answers=11))
train_cfg = dict(max_iters=4000)
default_hooks = dict(answers=dict(type='AnswerListHook'))

pipeline = [*_base_.steps, dict(type='PackQuestionInputs')]
data = dict(_base_.scenes, type='VQADataset', pipeline=pipeline)
train_dataloader = dict(dataset=dict(data, ann_file='annotations/questions_train.jsonl'))
val_dataloader = dict(
    dataset=dict(data, ann_file='annotations/questions_val.jsonl', test_mode=True)
)
test_dataloader = dict(
    dataset=dict(data, ann_file='annotations/questions_testA.jsonl', test_mode=True)
)
val_evaluator = dict(type='VQAMetric')
test_evaluator = val_evaluator
