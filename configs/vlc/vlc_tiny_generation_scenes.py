# Fine-tune the tiny VLC with a text decoder to generate answers to questions.
# Run `vlc-mm quickstart` first. It generates the scenes and the pretrained model.
_base_ = '../_base_/tiny_scenes.py'

decoder = dict(arch=dict(width=64, depth=1, heads=2, mlp_width=128), max_length=6, drop_rate=0.0)
model = dict(_base_.tiny, type='VLCAnswerGeneration', decoder=decoder)

pipeline = [*_base_.steps, dict(type='PackQuestionInputs')]
data = dict(_base_.scenes, type='VQADataset', pipeline=pipeline)
train_dataloader = dict(dataset=dict(data, ann_file='annotations/open_questions_train.jsonl'))
val_dataloader = dict(
    dataset=dict(data, ann_file='annotations/open_questions_val.jsonl', test_mode=True)
)
test_dataloader = dict(
    dataset=dict(data, ann_file='annotations/open_questions_testA.jsonl', test_mode=True)
)
val_evaluator = dict(type='AOKVQAMetric')
test_evaluator = val_evaluator
