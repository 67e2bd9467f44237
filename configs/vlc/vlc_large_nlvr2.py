# Fine-tune VLC-Large on NLVR2, to decide whether a sentence is true of two images.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = './vlc_base_nlvr2.py'

model = dict(
    backbone=dict(arch='large'),
    tokenizer='google-bert/bert-large-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-large'),
)
train_dataloader = dict(batch_size=32)
