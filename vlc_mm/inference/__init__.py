"""Predictions from a checkpoint alone.

`queries` turns the user's inputs into queries, `batching` decodes and batches them, `predictor`
runs the `model` on them, and `results` holds what comes back.
"""

# A checkpoint names its model and its transforms by their registered names.
import vlc_mm.registry  # noqa: F401
