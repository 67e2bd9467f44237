"""Finding, reading and converting checkpoints."""

from vlc_mm.checkpoints.io import read_checkpoint
from vlc_mm.checkpoints.loading import CheckpointLoadingMixin, LoadReport

__all__ = ['CheckpointLoadingMixin', 'LoadReport', 'read_checkpoint']
