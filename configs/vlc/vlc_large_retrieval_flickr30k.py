# Fine-tune VLC-Large for image-text retrieval on Flickr30K.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = './vlc_base_retrieval_flickr30k.py'

model = dict(
    backbone=dict(arch='large'),
    tokenizer='google-bert/bert-large-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-large'),
)
train_dataloader = dict(batch_size=4)
