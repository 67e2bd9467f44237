# Fine-tune VLC-Base on your own questions and answers, from a pretraining or VQA checkpoint.
# The data is `train.jsonl` and `val.jsonl`. Give the checkpoint as `load_from`.
_base_ = './vlc_base_vqa.py'

data_root = 'data/questions'

own = dict(_delete_=True, type='VQADataset', data_root=data_root)
train_dataloader = dict(
    batch_size=32, dataset=dict(own, ann_file='train.jsonl', pipeline=_base_.train_pipeline)
)
val_dataloader = dict(
    dataset=dict(own, ann_file='val.jsonl', test_mode=True, pipeline=_base_.test_pipeline)
)
test_dataloader = val_dataloader
test_evaluator = dict(submission=None)
model = dict(vqa_head=dict(num_answers=3129))
default_hooks = dict(
    answers=dict(rebuild=True), checkpoint=dict(save_best='accuracy', prefer_best=True)
)

train_cfg = dict(global_batch_size=32, val_interval=0.1)
optim_wrapper = dict(optimizer=dict(lr=1e-4))
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
