# Appendix B gives the epochs and the rate. The rest is as for grounding.
_base_ = './grounding.py'

train_cfg = dict(max_epochs=10)
