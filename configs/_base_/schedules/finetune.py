# Appendix B of the paper gives the epochs and the learning rate. The other settings are the same as
# for grounding.
_base_ = './grounding.py'

train_cfg = dict(max_epochs=10)
