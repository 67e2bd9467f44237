# Pretrain VLC-Base with only image-text matching (ITM).
# This is an ablation of the objectives.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(mim_head=None, mlm_head=None)
