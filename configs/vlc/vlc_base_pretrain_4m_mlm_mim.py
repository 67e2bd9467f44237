# Figure 5, left: MLM and MIM alone.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(itm_head=None)
