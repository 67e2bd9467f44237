# An ablation of the objectives: ITM alone.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(mim_head=None, mlm_head=None)
