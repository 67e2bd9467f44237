# An ablation of the objectives: MIM and ITM alone.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(mlm_head=None)
