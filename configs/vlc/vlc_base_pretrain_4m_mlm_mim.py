# Pretrain VLC-Base with only masked language modeling (MLM) and masked image modeling (MIM).
# This is an ablation of the objectives.
_base_ = './vlc_base_pretrain_4m.py'

model = dict(itm_head=None)
