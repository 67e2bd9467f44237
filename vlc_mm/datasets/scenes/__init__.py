"""Generated scenes of coloured shapes, for the quick start and for tests."""

from vlc_mm.datasets.scenes.captioned import write_captioned_scenes
from vlc_mm.datasets.scenes.layout import write_scenes

__all__ = ['write_captioned_scenes', 'write_scenes']
