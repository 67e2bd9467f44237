"""Names that a package exports without importing their module until they are used."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(package: str, **modules: str) -> Callable[[str], Any]:
    """Make the `__getattr__` of a package.

    Args:
        package: The package's name, for the error about an unknown attribute.
        **modules: For each exported name, the module that defines it, relative to `vlc_mm`.
    """

    def get_attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f'module {package!r} has no attribute {name!r}')
        return getattr(import_module(f'vlc_mm.{modules[name]}'), name)

    return get_attribute
