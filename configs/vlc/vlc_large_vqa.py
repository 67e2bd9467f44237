# Fine-tune VLC-Large for visual question answering (VQA) on VQAv2.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = './vlc_base_vqa.py'

model = dict(
    backbone=dict(arch='large'),
    tokenizer='google-bert/bert-large-uncased',
    init_cfg=dict(checkpoint='facebook/vit-mae-large'),
)
train_dataloader = dict(batch_size=64)
