# Train small blocks on top of frozen SigLIP to find zero, one or many objects.
# The data folder contains `train.jsonl`, `val.jsonl`, `instances_train.json` and
# `instances_val.json`. The category names of the detection files become phrases.
_base_ = './vlc_siglip_grounding.py'

expressions = _base_.train_dataloader.dataset
# An object that is smaller than a few patches cannot be seen in the map.
categories = dict(expressions, ann_file='instances_train.json', negatives=1, min_area=0.01)
# Category names pull a map towards every object of a kind, so expressions must outnumber them.
repeated = dict(type='RepeatDataset', times=3, dataset=expressions)
train_dataloader = dict(
    dataset=dict(_delete_=True, type='ConcatDataset', datasets=[repeated, categories])
)

val_expressions = _base_.val_dataloader.dataset
val_categories = dict(val_expressions, ann_file='instances_val.json')
joined = dict(_delete_=True, type='ConcatDataset')
# Validation chooses the threshold. Among all absent categories, the best one would find little.
balanced = dict(val_categories, negatives=4)
val_dataloader = dict(batch_size=64, dataset=dict(joined, datasets=[val_expressions, balanced]))
test_dataloader = dict(
    batch_size=64, dataset=dict(joined, datasets=[val_expressions, val_categories])
)
val_evaluator = dict(presence_min_area=0.02)
test_evaluator = val_evaluator

train_cfg = dict(max_epochs=7, val_interval=0.5)
default_hooks = dict(checkpoint=dict(save_best='f1'))
