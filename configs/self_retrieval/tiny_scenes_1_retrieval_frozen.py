# Stage 1 on synthetic scenes: train the retriever with a frozen tiny ResNet.
# tools/benchmarks/scene_captions.py generates the scenes. Many of their captions are generic.
_base_ = './resnet18_small_1_retrieval_frozen.py'

data_root = 'work_dirs/caption_scenes/data'
image_size = 32

# No weights exist for so small a ResNet. The next stage trains it.
resnet = dict(stem_channels=16, base_channels=16, num_stages=2, strides=(1, 2), dilations=(1, 1))
model = dict(
    image_encoder=dict(resnet, pretrained=None, norm_cfg=dict(type='GN', num_groups=4)),
    retriever=dict(width=64, word_width=32),
    decoder=dict(width=64, drop_rate=0.1),
    vocab_size=32,
    max_length=14,
    all_negatives_until=1.0,  # With so many generic captions, the hardest alone collapses.
    decoding='greedy',
)
pipeline = [
    dict(type='LoadPhoto'),
    dict(type='StretchImage', size=image_size),
    dict(type='PackInputs'),
]
scenes = dict(data_root=data_root, pipeline=pipeline)
# MMPretrain's tools would ask for persistent workers even where there are none.
no_workers = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(no_workers, dataset=scenes)
val_dataloader = dict(no_workers, dataset=scenes)
test_dataloader = dict(no_workers, dataset=dict(scenes, ann_file='test.csv'))
train_cfg = dict(max_epochs=1)
optim_wrapper = dict(dtype='float32', optimizer=dict(lr=2e-3))
default_hooks = dict(logger=dict(interval=100))
