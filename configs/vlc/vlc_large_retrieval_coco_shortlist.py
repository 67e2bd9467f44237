# Fine-tune VLC-Large for faster retrieval on COCO, with a contrastive head that shortlists the
# pairs to score.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = './vlc_base_retrieval_coco_shortlist.py'

model = dict(
    backbone=dict(arch='large'),
    tokenizer='google-bert/bert-large-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-large'),
)
train_dataloader = dict(batch_size=8)
