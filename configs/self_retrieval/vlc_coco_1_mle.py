# Stage 1 of 2 on COCO: train the caption decoder, given a VLC retriever that you already trained.
# This combination is in neither paper. Train the VLC with `vlc_base_retrieval_coco_shortlist.py`,
# and give it with --cfg-options model.retriever.pretrained=CHECKPOINT
_base_ = './resnet101_coco_3_mle.py'

previous_stage = None
image_size = 384
vlc = dict(backbone=dict(type='VLCEncoder', arch='base', img_size=image_size))
model = dict(image_encoder=None, retriever=dict(_delete_=True, type='VLCRetriever', model=vlc))
# 576 patches an image would fill 200 GB.
default_hooks = dict(captioning=dict(feature_cache=None))

load, pack = dict(type='LoadPhoto'), dict(type='PackInputs')
stretch = dict(type='StretchImage', size=image_size)
pipeline = [load, stretch, pack]
train_dataloader = dict(
    batch_size=32, dataset=dict(pipeline=[load, dict(stretch, quick=True), pack])
)
val_dataloader = dict(batch_size=16, dataset=dict(pipeline=pipeline))
test_dataloader = val_dataloader
