# An ablation of the objectives: MLM alone.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(mim_head=None, itm_head=None)
