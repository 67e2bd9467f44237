# Pretrain VLC-Large on COCO captions, with the paper's recipe.
_base_ = './vlc_base_pretrain.py'

model = dict(
    backbone=dict(arch='large'),
    tokenizer='google-bert/bert-large-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-large'),
)
train_dataloader = dict(batch_size=64)
