# Fine-tune VLC-Base with a text decoder to generate answers for A-OKVQA.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = [
    '../_base_/models/vlc_base_task.py',
    '../_base_/datasets/aokvqa.py',
    '../_base_/schedules/finetune.py',
    '../_base_/default_runtime.py',
]

model = dict(
    type='VLCAnswerGeneration',
    backbone=dict(img_size=_base_.image_size),
    decoder=dict(arch='base', pretrained='google-bert/bert-base-uncased'),
)
# The paper gives no settings. Layer decay would treat all of BERT as a new head, so there is one
# low rate, ALBEF's for its answer decoder.
train_cfg = dict(val_interval=200)
optim_wrapper = dict(
    optimizer=dict(lr=2e-5),
    constructor='DefaultOptimWrapperConstructor',
    paramwise_cfg=dict(_delete_=True, flat_decay_mult=0.0),
)

# This batch size is for a GPU with 80 GB. docs/gpus.md gives the sizes for smaller GPUs.
train_dataloader = dict(batch_size=128)
