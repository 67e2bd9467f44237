# The model settings that every task shares. A task's config adds the `type`.
model = dict(
    backbone=dict(type='VLCEncoder', arch='base', text_drop_rate=0.1),
    tokenizer='google-bert/bert-base-uncased',
    # Used only where no `load_from` is given.
    init_cfg=dict(type='Pretrained', checkpoint='facebook/vit-mae-base'),
)
