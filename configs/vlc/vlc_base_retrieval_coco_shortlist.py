# Beyond the paper: a contrastive head picks the pairs that the encoder scores.
_base_ = './vlc_base_retrieval_coco.py'

model = dict(contrastive_head=dict(width=256))
val_cfg = dict(shortlist=64)
test_cfg = dict(shortlist=64)
val_dataloader = dict(batch_size=32, dataset=dict(indices=1000))
test_dataloader = dict(batch_size=32)
