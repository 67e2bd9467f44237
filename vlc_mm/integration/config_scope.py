"""Lets a config inherit from `vlc_mm::path.py`. MMEngine accepts only a fixed list of packages."""

from functools import wraps
from pathlib import Path
from typing import Any

from mmengine.config import Config, config
from mmengine.config.utils import MODULE2PACKAGE


def _unmark_visualizer() -> None:
    """Drop the `_scope_` that a `vlc_mm::` base leaves on the visualizer, where it is not needed.

    MMPretrain's `browse_dataset.py` passes all the visualizer's keys to its constructor.
    """
    stock_fromfile = Config.fromfile

    @wraps(stock_fromfile)
    def fromfile(*args: Any, **kwargs: Any) -> Config:
        loaded = stock_fromfile(*args, **kwargs)
        visualizer = loaded.get('visualizer')
        is_marked = isinstance(visualizer, dict) and visualizer.get('_scope_') == 'vlc_mm'
        if is_marked and loaded.get('default_scope') == 'mmpretrain':
            del visualizer['_scope_']
        return loaded

    Config.fromfile = staticmethod(fromfile)


def apply() -> bool:
    """Add vlc_mm to MMEngine's list of packages, and tell MMEngine where it is installed."""
    MODULE2PACKAGE.setdefault('vlc_mm', 'vlc_mm')
    stock_get_path = config.get_installed_path

    # `pkg_resources`, where it exists, cannot locate an editable install.
    def get_installed_path(package: str) -> str:
        return str(Path(__file__).parents[1]) if package == 'vlc_mm' else stock_get_path(package)

    config.get_installed_path = get_installed_path
    _unmark_visualizer()
    return True
