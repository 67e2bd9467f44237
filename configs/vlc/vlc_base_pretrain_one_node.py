# The paper's model on the 4M set, within a day on one node of 8 GPUs: 30 passes, where the paper
# makes 160. The length is in passes, so a smaller corpus gives a shorter run. The schedule is ours,
# and has not been tuned.
_base_ = './vlc_base_pretrain_4m.py'

# A quarter of the paper's batch keeps three quarters of its updates, and needs no accumulation.
train_cfg = dict(global_batch_size=1024, max_iters=None, max_epochs=30)
auto_scale_lr = dict(base_batch_size=train_cfg['global_batch_size'])
