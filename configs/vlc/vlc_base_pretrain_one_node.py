# Pretrain VLC-Base on the 4M set with a short schedule, estimated to take less than a day on 8
# GPUs.
# It runs 30 epochs, where the paper runs 160. The length is in epochs, so a smaller corpus gives a
# shorter run. The schedule is ours, and has not been tuned.
_base_ = './vlc_base_pretrain_4m.py'

# A quarter of the paper's batch keeps three quarters of its updates, and needs no accumulation.
train_cfg = dict(global_batch_size=1024, max_iters=None, max_epochs=30)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
