# As in the paper: test a grounding checkpoint, whose greatest affinity scores a pair.
_base_ = [
    '../_base_/models/vlc_base_grounding.py',
    '../_base_/datasets/winoground.py',
    '../_base_/default_runtime.py',
]

model = dict(backbone=dict(img_size=_base_.image_size))
