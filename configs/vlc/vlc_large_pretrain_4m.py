# Pretrain VLC-Large on the paper's 4M set: COCO, Visual Genome, Conceptual Captions and SBU.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(
    backbone=dict(arch='large'),
    tokenizer='google-bert/bert-large-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-large'),
)
train_dataloader = dict(batch_size=64)
