# Test a VLC-Large grounding model on Winoground, as the paper does.
_base_ = './vlc_base_winoground.py'

model = dict(
    backbone=dict(arch='large'),
    tokenizer='google-bert/bert-large-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-large'),
)
