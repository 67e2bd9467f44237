# Fine-tune VLC-Base for visual question answering (VQA) on VQAv2.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = [
    '../_base_/models/vlc_base_task.py',
    '../_base_/datasets/vqa.py',
    '../_base_/schedules/finetune.py',
    '../_base_/default_runtime.py',
]

model = dict(type='VLCVQA', backbone=dict(img_size=_base_.image_size), answers=None)
default_hooks = dict(answers=dict(type='AnswerListHook'))

# This batch size is for a GPU with 80 GB. docs/gpus.md gives the sizes for smaller GPUs.
train_dataloader = dict(batch_size=128)
