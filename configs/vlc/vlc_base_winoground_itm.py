# Test a VLC-Base pretraining or retrieval model on Winoground, using its image-text matching score.
_base_ = [
    '../_base_/models/vlc_base_task.py',
    '../_base_/datasets/winoground.py',
    '../_base_/default_runtime.py',
]

model = dict(type='VLCMatching', backbone=dict(img_size=_base_.image_size))
