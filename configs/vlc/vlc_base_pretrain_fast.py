# Pretrain a modified VLC-Base that needs about half the computation of the paper's model.
# docs/benchmarks.md gives the gain in speed and the cost in accuracy.
_base_ = './vlc_base_pretrain.py'

model = dict(
    # The first nine blocks see each image once, however many captions it meets.
    backbone=dict(fusion_depth=3),
    shared_pass=True,
    mim_head=dict(decode_ratio=0.25),
)
