"""Prediction from a checkpoint alone, with no config.

`queries` turns the user's inputs into queries, `batching` decodes and batches their images,
`predictor` runs the `model` on the batches, and `results` holds what comes back. `search` ranks
images for a text. For grounding, `objects` applies the threshold, `coco_labels` writes results as a
COCO file, and `demo` serves a web page.
"""

# A checkpoint names its model and its transforms by their registered names.
import vlc_mm.registry  # noqa: F401
