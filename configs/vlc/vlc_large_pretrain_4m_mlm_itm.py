# Pretrain VLC-Large with only masked language modeling (MLM) and image-text matching (ITM).
_base_ = './vlc_large_pretrain_4m.py'

model = dict(mim_head=None)
# Without MIM, both passes encode every patch, so fewer samples fit in 80 GB.
train_dataloader = dict(batch_size=32)
