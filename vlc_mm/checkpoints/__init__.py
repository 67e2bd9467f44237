"""The way from a checkpoint file to a model.

1. `io.read_checkpoint` finds the file and reads it without running any of its code.
2. `load_checkpoint` recognises its layout, and returns a `Checkpoint`: the weights under our
   parameter names (see `converters`), and their `metadata`.
3. `build_model` builds the stored config, or one inferred from the weights if none is stored.
4. `CheckpointLoadingMixin` loads the weights into the model, and reports what does not fit.

Training builds its model from the user's config, so `load_from` skips step 3.
"""

from vlc_mm.checkpoints.build import build_model
from vlc_mm.checkpoints.checkpoint import Checkpoint, load_checkpoint
from vlc_mm.checkpoints.io import read_checkpoint
from vlc_mm.checkpoints.loading import CheckpointLoadingMixin

__all__ = [
    'Checkpoint',
    'CheckpointLoadingMixin',
    'build_model',
    'load_checkpoint',
    'read_checkpoint',
]
