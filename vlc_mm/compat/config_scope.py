"""MMEngine accepts `package::config.py` only for a fixed list of packages."""

from pathlib import Path

from mmengine.config import config
from mmengine.config.utils import MODULE2PACKAGE


def apply() -> bool:
    MODULE2PACKAGE.setdefault('vlc_mm', 'vlc_mm')
    look_up = config.get_installed_path

    # `pkg_resources`, where it exists, cannot locate an editable install.
    def get_installed_path(package: str) -> str:
        return str(Path(__file__).parents[1]) if package == 'vlc_mm' else look_up(package)

    config.get_installed_path = get_installed_path
    return True
