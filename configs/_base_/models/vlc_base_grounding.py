model = dict(
    type='VLCGrounding',
    backbone=dict(type='VLCEncoder', arch='base'),
    tokenizer='google-bert/bert-base-uncased',
    head=dict(type='AffinityGroundingHead', scale=2.0, method='exact', step=4),
    zoom=None,
    # Used only where no `load_from` is given.
    init_cfg=dict(type='Pretrained', checkpoint='facebook/vit-mae-base'),
)
