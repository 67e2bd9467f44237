"""Stands in for a package that OpenMMLab imports and the measurements never call.

`wheels.install_missing` copies this file to the package's name. Any name can then be imported from
the package or its submodules. Calling one raises an error that skips the test or the row.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn
from unittest import SkipTest


class MissingPackageError(ImportError, SkipTest):
    """A function of a package that is not installed was called."""


class _Placeholder(type):
    """A class whose attributes are more such classes. It can be subclassed, but not called."""

    def __getattr__(cls, name: str) -> type:
        return __getattr__(name)

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise MissingPackageError(f'{__name__} is not installed')


def __getattr__(name: str) -> type:
    if name.startswith('__'):
        raise AttributeError(name)
    return _Placeholder(name, (), {})


class _SubmoduleImporter:
    """Finds and loads any submodule of this package, as another placeholder."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_submodule = name.startswith(f'{__name__}.')
        return ModuleSpec(name, self, is_package=True) if is_submodule else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)['__getattr__'] = __getattr__


__version__ = '0'
__path__: list[str] = []
sys.meta_path.append(_SubmoduleImporter())
