"""Lets MMEngine resolve `package::config.py` without `pkg_resources`, which setuptools dropped."""

from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import mmengine.config.config
import mmengine.utils
import mmengine.utils.package_utils
from mmengine.config.utils import MODULE2PACKAGE


def _find_folder(package: str) -> str | None:
    modules = {distribution: module for module, distribution in MODULE2PACKAGE.items()}
    spec = find_spec(modules.get(package, package.replace('-', '_')))
    return str(Path(spec.origin).parent) if spec and spec.origin else None


def is_installed(package: str) -> bool:
    """Return whether a distribution or a module of this name is installed."""
    return _find_folder(package) is not None or any(metadata.distributions(name=package))


def get_installed_path(package: str) -> str:
    """Return an installed package's folder, or raise `ModuleNotFoundError`."""
    if (folder := _find_folder(package)) is None:
        raise ModuleNotFoundError(f'{package} is not installed. Run: pip install {package}')
    return folder


def apply() -> bool:
    """Replace MMEngine's two functions wherever it imported them, if `pkg_resources` is missing."""
    if find_spec('pkg_resources') is not None:
        return False
    importers = (mmengine.utils.package_utils, mmengine.utils, mmengine.config.config, mmengine)
    for module in importers:
        for function in (is_installed, get_installed_path):
            if hasattr(module, function.__name__):
                setattr(module, function.__name__, function)
    return True
