"""Registers every component in MMPretrain's registries. `custom_imports` names this module."""

from importlib import import_module

import mmpretrain.registry
from mmengine.registry import Registry

from vlc_mm.checkpoints.io import register_loader

_PACKAGES = ('models', 'datasets', 'evaluation', 'engine', 'visualization')


def _add_scope() -> None:
    """Configs inherited through `vlc_mm::` carry our scope. It resolves as MMPretrain's does."""
    for name in mmpretrain.registry.__all__:
        parent = getattr(mmpretrain.registry, name)
        Registry(parent.name, parent=parent, scope='vlc_mm', locations=[__name__])


for _package in _PACKAGES:
    import_module(f'mmpretrain.{_package}')
    import_module(f'vlc_mm.{_package}')
for _module in ('captioner', 'decoder', 'retrievers', 'hook', 'metrics'):
    import_module(f'vlc_mm.captioning.{_module}')
_add_scope()
register_loader()
