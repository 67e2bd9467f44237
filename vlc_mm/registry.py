"""Importing this module registers every component in MMPretrain's registries.

Configs name it in `custom_imports`. A new package of components must be imported here.
"""

from importlib import import_module

import mmpretrain.registry
from mmengine.registry import Registry

_PACKAGES = ('models', 'datasets', 'evaluation', 'engine', 'visualization')


def _add_scope() -> None:
    """Make the `vlc_mm` scope, which `vlc_mm::` bases carry, resolve types as MMPretrain's does."""
    for name in mmpretrain.registry.__all__:
        parent = getattr(mmpretrain.registry, name)
        Registry(parent.name, parent=parent, scope='vlc_mm', locations=[__name__])


for _package in _PACKAGES:
    import_module(f'mmpretrain.{_package}')
    import_module(f'vlc_mm.{_package}')
for _module in ('captioner', 'decoder', 'retrievers', 'hook', 'metrics'):
    import_module(f'vlc_mm.captioning.{_module}')
_add_scope()
