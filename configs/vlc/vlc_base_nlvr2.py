# Fine-tune VLC-Base on NLVR2, to decide whether a sentence is true of two images.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = [
    '../_base_/models/vlc_base_task.py',
    '../_base_/datasets/nlvr2.py',
    '../_base_/schedules/finetune.py',
    '../_base_/default_runtime.py',
]

# A second modality type for the right image, and the batch, are the authors' release's.
model = dict(type='VLCNLVR', backbone=dict(img_size=_base_.image_size), second_type=True)
train_cfg = dict(global_batch_size=128)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])

# This batch size is for a GPU with 80 GB. docs/gpus.md gives the sizes for smaller GPUs.
train_dataloader = dict(batch_size=128)
