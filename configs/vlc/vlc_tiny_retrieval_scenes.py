# Fine-tune the tiny VLC for image-text retrieval.
# Run `vlc-mm quickstart` first. It generates the scenes and the pretrained model.
_base_ = '../_base_/tiny_scenes.py'

# Colours alone expose nearly any random caption, so the false ones are the batch's hardest.
model = dict(
    _base_.tiny, type='VLCRetrieval', negatives=1, contrastive_head=dict(width=64), hardest=True
)
train_cfg = dict(max_iters=3000)
val_cfg = dict(type='RetrievalLoop', pairs_at_once=64)
test_cfg = val_cfg

pack = dict(type='PackInputs', algorithm_keys=['text', 'false_texts'])
data = dict(_base_.scenes, type='RetrievalDataset', pipeline=[*_base_.steps, pack])
train_dataloader = dict(
    dataset=dict(
        data, type='ImageCaptionDataset', ann_file='annotations/captions_train.json', false_texts=1
    )
)
val_dataloader = dict(batch_size=10, dataset=dict(data, ann_file='annotations/captions_val.json'))
test_dataloader = dict(
    batch_size=10, dataset=dict(data, ann_file='annotations/captions_testA.json')
)
val_evaluator = dict(type='RetrievalMetric')
test_evaluator = val_evaluator
