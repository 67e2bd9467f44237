"""Generated scenes of coloured shapes, for the quick start and for tests."""

from vlc_mm.datasets.scenes.baselines import colour_only_accuracy
from vlc_mm.datasets.scenes.captioned import write_captioned_scenes
from vlc_mm.datasets.scenes.writer import write_scenes

__all__ = ['colour_only_accuracy', 'write_captioned_scenes', 'write_scenes']
