"""Bridges between the official OpenMMLab releases and a current torch, transformers and setuptools.

Each bridge waits until the module that it mends is imported, and acts only where its gap exists.
"""

from importlib import import_module

from vlc_mm.compat.import_hooks import explain_import_error, when_imported
from vlc_mm.compat.opencv import explain_missing_library

_BRIDGES = (
    ('mmengine', 'package_lookup'),
    ('mmengine', 'config_scope'),
    ('mmengine', 'config_text'),
    ('mmengine.runner', 'checkpoint_loading'),
    ('mmengine.runner', 'atomic_save'),
    ('mmengine.runner', 'amp'),
    ('mmengine.runner', 'distributed'),
    ('mmengine.runner', 'forking'),
    ('mmcv.utils', 'compiled_ops'),
    ('mmpretrain', 'multimodal'),
    ('mmpretrain', 'model_index'),
    ('mmpretrain', 'inferencers'),
)
active_patches: list[str] = []


def install_patches() -> None:
    explain_import_error('cv2', explain_missing_library)
    for trigger, bridge in _BRIDGES:

        def apply(bridge: str = bridge) -> None:
            if import_module(f'{__name__}.{bridge}').apply():
                active_patches.append(bridge)

        when_imported(trigger, apply)
