"""Patches that let OpenMMLab run on current versions of torch, transformers and setuptools.

`import vlc_mm` installs import hooks, which apply each patch when the package that it fixes is
imported. A patch changes only behavior that would otherwise fail. `vlc-mm doctor` lists the active
patches.

- `compiled_ops`: MMDetection imports compiled ops that mmcv-lite lacks. The patch adds placeholders
  that raise an error when they are called. vlc_mm calls none of them.
- `multimodal`: MMPretrain's BLIP and OFA import names that transformers has removed. The patch
  disables MMPretrain's multimodal models, and keeps its datasets.
- `checkpoint_loading`: since torch 2.6, `torch.load` rejects MMEngine's checkpoints. When that
  happens, the patch retries with an allowlist of the classes that may be unpickled.
- `package_lookup`: MMEngine resolves config paths such as `mmpretrain::...` with `pkg_resources`,
  which setuptools has removed. The patch finds packages with `importlib`.
- `cpu_distributed`: MMEngine assumes that each process has a GPU. On a machine without one, the
  patch uses the gloo backend.
- `opencv`: `import cv2` fails without libGL. The patch raises an error that explains the fix.

Each patch except `opencv` is a module with an `apply()` function. The other modules in
`vlc_mm.compat` handle differences between versions of the dependencies, and only vlc_mm calls them.
The following features need a minimum version of torch:

- ONNX export needs torch 2.6.
- Fused AdamW on a CPU, and adding your own classes to the checkpoint allowlist, need torch 2.4.
- Training in float16 on a CPU needs torch 2.3. bfloat16 works on every supported version.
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
