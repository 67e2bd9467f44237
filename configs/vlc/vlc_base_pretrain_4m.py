# Pretrain VLC-Base on the paper's 4M set: COCO, Visual Genome, Conceptual Captions and SBU.
_base_ = [
    '../_base_/models/vlc_base_pretrain.py',
    '../_base_/datasets/corpus_4m.py',
    '../_base_/schedules/pretrain.py',
    '../_base_/default_runtime.py',
]

model = dict(backbone=dict(img_size=_base_.image_size))

# This batch size is for a GPU with 80 GB. docs/gpus.md gives the sizes for smaller GPUs.
train_dataloader = dict(batch_size=128)
