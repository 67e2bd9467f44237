# Pretrain VLC-Large with only masked image modeling (MIM) and image-text matching (ITM).
_base_ = './vlc_large_pretrain_4m.py'

model = dict(mlm_head=None)
