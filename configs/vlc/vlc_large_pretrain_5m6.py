# Pretrain VLC-Large on the paper's 5.6M set, which adds VQA, GQA, Flickr30K and Open Images data to
# the 4M set.
_base_ = './vlc_base_pretrain_5m6.py'

model = dict(
    backbone=dict(arch='large'),
    tokenizer='google-bert/bert-large-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-large'),
)
train_dataloader = dict(batch_size=64)
