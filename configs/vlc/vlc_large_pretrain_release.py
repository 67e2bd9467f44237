# Pretrain VLC-Large on the 4M set, following the authors' released code where it differs from the
# paper.
_base_ = './vlc_base_pretrain_release.py'

model = dict(
    backbone=dict(arch='large'),
    tokenizer='google-bert/bert-large-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-large'),
)
train_dataloader = dict(batch_size=64)
