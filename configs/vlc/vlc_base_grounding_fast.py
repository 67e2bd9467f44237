# Grounding on a small set of your own, from frozen MAE with late fusion and no caption pretraining.
# The settings were chosen on held-out training photos; see docs/results.md.
_base_ = './vlc_siglip_grounding.py'

model = dict(
    backbone=dict(
        _delete_=True,
        type='FrozenViTEncoder',
        arch='base',
        img_size=_base_.image_size,
        pretrained_words='google-bert/bert-base-uncased',
        image_layers=[10],
        drop_rate=0.25,
        drop_path_rate=0.1,
    ),
    tokenizer='google-bert/bert-base-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-base'),
)
