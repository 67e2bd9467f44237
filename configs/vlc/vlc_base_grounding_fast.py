# Grounding on a small set of your own, from MAE with late fusion and no caption pretraining.
_base_ = './vlc_siglip_grounding.py'

model = dict(
    backbone=dict(
        _delete_=True,
        type='VLCEncoder',
        arch='base',
        img_size=_base_.image_size,
        # The paper's fresh LayerNorm would disturb MAE's features.
        embedding='release',
        fusion_depth=2,
        frozen_stages=10,
        skip_text_stem=True,
        pretrained_words='google-bert/bert-base-uncased',
    ),
    tokenizer='google-bert/bert-base-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-base'),
)
optim_wrapper = dict(optimizer=dict(lr=2e-4))
