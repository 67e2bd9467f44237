# Test or fine-tune `dandelin/vilt-b32-finetuned-coco` on COCO retrieval.
# Images keep their aspect ratio, as ViLT expects.
_base_ = './vlc_base_retrieval_coco.py'

model = dict(
    backbone=dict(embedding='vilt', img_size=384, patch_size=32, text_drop_rate=0.0),
    itm_head=dict(pooler=True),
    init_cfg=dict(checkpoint='dandelin/vilt-b32-finetuned-coco'),
)

image_size = 384
steps = [dict(type='LoadPhoto'), dict(type='ResizeToPatches', short_side=image_size)]
loader = dict(collate_fn=dict(type='pseudo_collate'), dataset=dict(pipeline=[*steps, _base_.pack]))
train_dataloader = loader
val_dataloader = loader
test_dataloader = loader

# ViLT's own rate, without layer decay.
optim_wrapper = dict(optimizer=dict(lr=1e-4), paramwise_cfg=dict(layer_decay_rate=1.0))
