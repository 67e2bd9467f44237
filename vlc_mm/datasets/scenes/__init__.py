"""Generated scenes of coloured shapes, for the quick start and for tests."""

from vlc_mm.datasets.scenes.layout import write_scenes

__all__ = ['write_scenes']
