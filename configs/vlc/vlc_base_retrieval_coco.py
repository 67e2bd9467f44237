# Fine-tune VLC-Base for image-text retrieval on COCO.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = [
    '../_base_/models/vlc_base_task.py',
    '../_base_/datasets/coco_retrieval.py',
    '../_base_/schedules/finetune.py',
    '../_base_/default_runtime.py',
]

model = dict(type='VLCRetrieval', backbone=dict(img_size=_base_.image_size), negatives=15)
val_cfg = dict(type='RetrievalLoop')
test_cfg = dict(type='RetrievalLoop')

# This batch size is for a GPU with 80 GB. docs/gpus.md gives the sizes for smaller GPUs.
train_dataloader = dict(batch_size=16)
