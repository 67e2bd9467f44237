# Stage 1 of 3 on synthetic scenes: fine-tune the quick start's VLC to serve as the retriever.
_base_ = '../vlc/vlc_tiny_retrieval_scenes.py'

data_root = 'work_dirs/caption_scenes/data'
files = dict(data_root=data_root, data_prefix='images')
train_dataloader = dict(dataset=dict(files, ann_file='train.csv'))
val_dataloader = dict(dataset=dict(files, ann_file='val.csv'))
test_dataloader = dict(dataset=dict(files, ann_file='test.csv'))
train_cfg = dict(max_iters=400)
