# Stage 2 of 3, with a VLC retriever: train the caption decoder by maximum likelihood.
# Give the checkpoint of `tiny_scenes_vlc_1_retrieval.py` as `model.retriever.pretrained`.
_base_ = './tiny_scenes_3_mle.py'

previous_stage = None
image_size = 48
backbone = dict(type='VLCEncoder', arch='tiny', img_size=image_size, patch_size=8, vocab_size=32)
vlc = dict(backbone=backbone, contrastive_head=dict(width=64))
model = dict(image_encoder=None, retriever=dict(_delete_=True, type='VLCRetriever', model=vlc))

pipeline = [
    dict(type='LoadPhoto'),
    dict(type='StretchImage', size=image_size),
    dict(type='PackInputs'),
]
train_dataloader = dict(dataset=dict(pipeline=pipeline))
val_dataloader = dict(dataset=dict(pipeline=pipeline))
test_dataloader = dict(dataset=dict(pipeline=pipeline))
