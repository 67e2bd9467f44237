# Pretraining with about half of the arithmetic. This is not the paper's model; docs/benchmarks.md
# says what it gains and what it costs.
_base_ = './vlc_base_pretrain.py'

model = dict(
    # The first nine blocks see each image once, however many captions it meets.
    backbone=dict(fusion_depth=3),
    shared_pass=True,
    mim_head=dict(decode_ratio=0.25),
)
