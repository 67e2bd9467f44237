# Start from a pretrained VLC: --cfg-options load_from=CHECKPOINT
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

# The most that suits a GPU of 80 GB. docs/gpus.md has the sizes for smaller ones.
train_dataloader = dict(batch_size=128)
