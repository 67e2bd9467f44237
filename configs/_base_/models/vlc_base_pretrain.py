model = dict(
    type='VLCPretraining',
    backbone=dict(type='VLCEncoder', arch='base'),
    tokenizer='google-bert/bert-base-uncased',
    mlm_head=dict(type='VLCMLMHead', mask_ratio=0.15, whole_word=False, loss_weight=1.0),
    mim_head=dict(type='VLCMIMHead', mask_ratio=0.6, depth=8, norm_pix=False, loss_weight=1.0),
    itm_head=dict(type='VLCITMHead', swap_ratio=0.5, loss_weight=1.0),
    init_cfg=dict(type='Pretrained', checkpoint='facebook/vit-mae-base'),
)
