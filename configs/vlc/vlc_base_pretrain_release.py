# Pretrain VLC-Base on the 4M set, following the authors' released code where it differs from the
# paper.
# docs/paper.md describes the differences.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(
    backbone=dict(embedding='release', text_drop_rate=0.1),
    mlm_head=dict(whole_word=True, transform=True, mask_share=0.8),
    mim_head=dict(norm_pix=True),
    itm_head=dict(pooler=True),
    wpa_head=dict(type='VLCWPAHead', loss_weight=0.1),
)

bicubic = dict(backend='pillow', interpolation='bicubic')
train_pipeline = [
    dict(type='LoadPhoto'),
    dict(type='FlipWithText', prob=0.5),
    dict(
        bicubic, type='QuickRandomResizedCrop', scale=_base_.image_size, crop_ratio_range=(0.8, 1.0)
    ),
    _base_.pack,
]
test_pipeline = [
    dict(type='LoadPhoto'),
    dict(type='StretchImage', size=_base_.image_size),
    _base_.pack,
]
corpora = [dict(corpus, pipeline=train_pipeline) for corpus in _base_.corpora]
train_dataloader = dict(dataset=dict(datasets=corpora))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

# 2,500 updates of warm-up, and MAE's position table stays fixed.
param_scheduler = dict(warmup=0.0125)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={'patch_embed.positions': dict(lr_mult=0.0)}))
