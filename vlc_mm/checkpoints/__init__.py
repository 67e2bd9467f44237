"""Finding, reading and converting checkpoints."""

from vlc_mm.checkpoints.fitting import FitsCheckpoints, LoadReport
from vlc_mm.checkpoints.sources import read_checkpoint

__all__ = ['FitsCheckpoints', 'LoadReport', 'read_checkpoint']
