"""Captioning by self-retrieval (Liu et al., 2018): the model, its data, hook and metrics."""
