# Fine-tune VLC-Base for faster retrieval on COCO, with a contrastive head that shortlists the pairs
# to score.
# The contrastive head is not in the paper.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = './vlc_base_retrieval_coco.py'

# The head learns from the images that all ranks hold at once, so each gets fewer false captions.
# So `batch_size` changes the loss here.
model = dict(contrastive_head=dict(width=256), negatives=3, hardest=True)
train_dataloader = dict(batch_size=16, dataset=dict(false_texts=3))
val_cfg = dict(shortlist=64)
test_cfg = dict(shortlist=64)
val_dataloader = dict(batch_size=32, dataset=dict(indices=1000))
test_dataloader = dict(batch_size=32)
