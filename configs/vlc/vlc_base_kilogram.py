# Test a pretrained VLC-Base on the KiloGram tangram benchmark, with no fine-tuning.
_base_ = [
    '../_base_/models/vlc_base_task.py',
    '../_base_/datasets/kilogram.py',
    '../_base_/default_runtime.py',
]

model = dict(type='VLCMatching', backbone=dict(img_size=_base_.image_size))
