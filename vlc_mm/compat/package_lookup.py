"""MMEngine resolves `package::config.py` with `pkg_resources`, which setuptools has dropped."""

from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import mmengine.config.config
import mmengine.utils
import mmengine.utils.package_utils
from mmengine.config.utils import MODULE2PACKAGE


def _folder(package: str) -> str | None:
    modules = {distribution: module for module, distribution in MODULE2PACKAGE.items()}
    spec = find_spec(modules.get(package, package.replace('-', '_')))
    return str(Path(spec.origin).parent) if spec and spec.origin else None


def is_installed(package: str) -> bool:
    return _folder(package) is not None or any(metadata.distributions(name=package))


def get_installed_path(package: str) -> str:
    folder = _folder(package)
    if folder is None:
        raise ModuleNotFoundError(f'{package} is not installed. Run: pip install {package}')
    return folder


def apply() -> bool:
    if find_spec('pkg_resources') is not None:
        return False
    users = (mmengine.utils.package_utils, mmengine.utils, mmengine.config.config, mmengine)
    for module in users:
        for function in (is_installed, get_installed_path):
            if hasattr(module, function.__name__):
                setattr(module, function.__name__, function)
    return True
