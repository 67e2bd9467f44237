# Fine-tune VLC-Base for image-text retrieval on Flickr30K.
# Start from a pretrained VLC with --cfg-options load_from=CHECKPOINT
_base_ = './vlc_base_retrieval_coco.py'

data_root = 'data/flickr30k'
files = dict(data_root=data_root, ann_file='dataset_flickr30k.json', data_prefix='images')
train_dataloader = dict(dataset=files)
val_dataloader = dict(dataset=files)
test_dataloader = dict(dataset=files)
