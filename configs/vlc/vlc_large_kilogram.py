# Test a pretrained VLC-Large on the KiloGram tangram benchmark, with no fine-tuning.
_base_ = './vlc_base_kilogram.py'

model = dict(
    backbone=dict(arch='large'),
    tokenizer='google-bert/bert-large-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-large'),
)
