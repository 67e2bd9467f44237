"""Connects vlc_mm's features to OpenMMLab, without changing how other people's models run.

OpenMMLab has no extension point for these features, so each module here wraps a few of its
functions. The wrappers ask `vlc_mm.integration.dispatch` whether the model or the run is ours,
and otherwise call the original.
"""

from vlc_mm.compat.import_hooks import patch_on_import


def install_integration() -> None:
    """Schedule every patch of this package. This imports none of the packages that are patched."""
    patch_on_import('mmengine', 'vlc_mm.integration.config_scope')
    patch_on_import('mmengine.runner', 'vlc_mm.integration.runner')
    patch_on_import('mmengine.runner', 'vlc_mm.integration.vis_scheduler')
    patch_on_import('mmengine.infer', 'vlc_mm.integration.mmengine_inferencers')
    patch_on_import('mmpretrain', 'vlc_mm.integration.model_index')
    patch_on_import('mmpretrain', 'vlc_mm.integration.mmpretrain_inferencers')
