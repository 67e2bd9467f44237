"""Repairs that let the OpenMMLab releases run on a current torch, transformers and setuptools.

A patch is a module with an `apply()` function. It is applied once the package that it repairs has
been imported, and changes only what would otherwise fail. vlc_mm's own features are connected to
OpenMMLab in `vlc_mm.integration`. The other modules here hide differences between versions, and
are called by vlc_mm alone.
"""

from vlc_mm.compat.import_hooks import explain_import_error, patch_on_import
from vlc_mm.compat.opencv import explain_missing_library


def install_patches() -> None:
    """Schedule every repair. This imports none of the packages that are repaired."""
    explain_import_error('cv2', explain_missing_library)
    patch_on_import('mmengine', 'vlc_mm.compat.package_lookup')
    patch_on_import('mmengine.runner', 'vlc_mm.compat.checkpoint_loading')
    patch_on_import('mmengine.runner', 'vlc_mm.compat.cpu_distributed')
    patch_on_import('mmcv.utils', 'vlc_mm.compat.compiled_ops')
    patch_on_import('mmpretrain', 'vlc_mm.compat.multimodal')
