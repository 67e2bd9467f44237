"""Loads checkpoints from vlc_mm and from other projects.

Loading has four steps:

1. `read_checkpoint` finds the file and reads it without running any of its code.
2. `load_checkpoint` recognizes the file's layout, and returns a `Checkpoint`. This object contains
   the weights, renamed to vlc_mm's parameter names (see `converters`), and their `metadata`.
3. `build_model` builds the model from the stored config. If no config is stored, it infers one from
   the weights.
4. `CheckpointLoadingMixin` loads the weights into the model, and reports any mismatch.

Training builds the model from your config, so `load_from` skips step 3. If your config does not set
the embedding type, patch size, fusion depth, pooler or number of answers, `vlc-mm train` and
`vlc-mm test` take them from the checkpoint.

Weights that do not match the model are handled as follows:

- A missing backbone weight or a wrong shape raises an error that lists every mismatch.
- A head that is missing from the checkpoint is newly initialized for training, and raises an error
  in testing. A head whose weights match only in part causes a warning.
- Image position embeddings are resized bicubically, or with ViLT's own method for ViLT.
- LayerNorm's epsilon comes from the checkpoint's own config, if that sets it. The default is 1e-12
  for weights from the `transformers` library, and 1e-6 for others.
- An MAE file without a decoder leaves the masked image modeling head newly initialized. The decoder
  of an MAE trained on normalized pixels, such as MMPretrain's, needs `mim_head.norm_pix=True`.
- The retrieval head in the VLC authors' checkpoints is loaded as the "match" logit of the two-class
  image-text matching head. The retrieval scores do not change.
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
