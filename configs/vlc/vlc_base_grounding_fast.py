# Train four small blocks for grounding on top of frozen MAE, with no caption pretraining.
# The settings were chosen on held-out training images. See docs/results.md.
_base_ = './vlc_siglip_grounding.py'

image_size = 160

model = dict(
    backbone=dict(
        _delete_=True,
        type='FrozenViTEncoder',
        arch='base',
        img_size=image_size,
        pretrained_words='google-bert/bert-base-uncased',
        depth=4,
        heads=4,
        drop_rate=0.25,
        drop_path_rate=0.1,
    ),
    tokenizer='google-bert/bert-base-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-base'),
)

steps = [dict(type='StretchImage', size=image_size), _base_.pack]
train_dataloader = dict(dataset=dict(pipeline=[_base_.load, dict(type='FlipWithText'), *steps]))
val_dataloader = dict(dataset=dict(pipeline=[_base_.load, *steps]))
test_dataloader = val_dataloader

train_cfg = dict(max_epochs=18)
