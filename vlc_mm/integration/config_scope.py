"""Lets a config inherit from `vlc_mm::path.py`. MMEngine accepts only a fixed list of packages."""

from pathlib import Path

from mmengine.config import config
from mmengine.config.utils import MODULE2PACKAGE


def apply() -> bool:
    """Add vlc_mm to MMEngine's list of packages, and tell MMEngine where it is installed."""
    MODULE2PACKAGE.setdefault('vlc_mm', 'vlc_mm')
    stock_get_path = config.get_installed_path

    # `pkg_resources`, where it exists, cannot locate an editable install.
    def get_installed_path(package: str) -> str:
        return str(Path(__file__).parents[1]) if package == 'vlc_mm' else stock_get_path(package)

    config.get_installed_path = get_installed_path
    return True
