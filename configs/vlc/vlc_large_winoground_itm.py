# Test a VLC-Large pretraining or retrieval model on Winoground, using its image-text matching
# score.
_base_ = './vlc_base_winoground_itm.py'

model = dict(
    backbone=dict(arch='large'),
    tokenizer='google-bert/bert-large-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-large'),
)
