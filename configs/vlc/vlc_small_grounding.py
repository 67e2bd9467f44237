# Fine-tune the model from `vlc_small_pretrain.py` for grounding.
# Give the pretrained checkpoint as `load_from`.
_base_ = './vlc_siglip_grounding.py'

image_size = 64

model = dict(
    backbone=dict(
        _delete_=True,
        type='VLCEncoder',
        arch=dict(width=128, depth=4, heads=4, mlp_width=256),
        img_size=image_size,
        patch_size=8,
        fusion_depth=2,
        drop_path_rate=0.1,
    ),
    head=dict(step=2),
    init_cfg=None,
)

steps = [dict(type='StretchImage', size=image_size), _base_.pack]
train_dataloader = dict(dataset=dict(pipeline=[_base_.load, dict(type='FlipWithText'), *steps]))
val_dataloader = dict(dataset=dict(pipeline=[_base_.load, *steps]))
test_dataloader = val_dataloader

train_cfg = dict(max_epochs=6)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
default_hooks = dict(stem_cache=dict(folder=None))
