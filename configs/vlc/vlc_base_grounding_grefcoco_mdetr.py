# Fine-tune VLC-Base on gRefCOCO, reading the same annotation files as MMDetection's configs.
# Those files have no masks.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = './vlc_base_grounding_grefcoco.py'

pattern = 'mdetr_annotations/finetune_grefcoco_{}.json'
train_dataloader = dict(dataset=dict(ann_file=pattern.format('train'), split=None))
val_dataloader = dict(dataset=dict(ann_file=pattern.format('val'), split=None))
test_sets = [
    dict(_base_.held_out, ann_file=pattern.format('val')),
    dict(_base_.held_out, ann_file=pattern.format('testA')),
    dict(_base_.held_out, ann_file=pattern.format('testB')),
]
test_dataloader = dict(dataset=dict(_delete_=True, type='ConcatDataset', datasets=test_sets))
