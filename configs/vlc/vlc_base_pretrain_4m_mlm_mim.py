# An ablation of the objectives: MLM and MIM alone.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(itm_head=None)
