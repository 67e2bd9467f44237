# Test a VLC-Base grounding model on Winoground, as the paper does.
# The score of an image and a caption is their highest patch affinity.
_base_ = [
    '../_base_/models/vlc_base_grounding.py',
    '../_base_/datasets/winoground.py',
    '../_base_/default_runtime.py',
]

model = dict(backbone=dict(img_size=_base_.image_size))
