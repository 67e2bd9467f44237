"""Print versions, devices and active patches, and name the remedy for a broken install."""

import argparse
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from importlib import import_module, metadata

from vlc_mm import __version__
from vlc_mm.compat.import_hooks import active_patches
from vlc_mm.compat.opencv import HeadlessNodeError

_REINSTALL = 'pip install --force-reinstall --no-deps'
# In the order in which they need each other: a module, and what mends it.
_MODULES = {
    'numpy': f'{_REINSTALL} numpy',
    'torch': 'pip install torch',
    'torchvision': 'pip install --force-reinstall torch torchvision, since the two must match',
    'PIL': f'{_REINSTALL} pillow',
    'cv2': f'{_REINSTALL} opencv-python-headless',
    'pyarrow': f'{_REINSTALL} pyarrow',
    'pycocotools.mask': f'{_REINSTALL} pycocotools, since it must match NumPy',
    'tokenizers': 'pip install tokenizers',
    'transformers': 'pip install transformers',
    'mmengine': "pip install 'mmengine>=0.10.7,<0.11'",
    'mmcv.ops': "pip uninstall -y mmcv mmcv-lite && pip install 'mmcv-lite>=2.0.1,<2.2', or build "
    'mmcv again for this torch',
    'mmpretrain': "pip install 'mmpretrain>=1.2.0,<1.3' 'mmcv-lite>=2.0.1,<2.2'",
    'mmdet': "pip install 'mmdet>=3.3.0,<3.4' 'mmcv-lite>=2.0.1,<2.2'",
    'vlc_mm.registry': 'pip install -r requirements/runtime.txt, in the checkout',
}
_LEAST_SHARED_MEMORY = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _version(module: str) -> str:
    package = module.partition('.')[0]
    return getattr(import_module(package), '__version__', None) or metadata.version(package)


def _import_problems() -> Iterator[str]:
    """Stops at the first, since the rest would fail of the same cause."""
    for module, remedy in _MODULES.items():
        try:
            import_module(module)
        except HeadlessNodeError as error:
            yield str(error)
            return
        except Exception as error:
            reason = ' '.join(str(error).split())
            yield f'{module} does not import ({type(error).__name__}: {reason}). Run: {remedy}'
            return
        if not module.startswith('vlc_mm'):
            print(f'{module.partition(".")[0]:<14}{_version(module)}')


def _driver_sees_a_gpu() -> bool:
    if not shutil.which('nvidia-smi') or os.environ.get('CUDA_VISIBLE_DEVICES') == '':
        return False
    return 'GPU ' in subprocess.run(['nvidia-smi', '-L'], capture_output=True, text=True).stdout


def _device_problems() -> Iterator[str]:
    import torch

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = [f'{gpu.name} ({gpu.total_memory >> 30} GiB)' for gpu in gpus]
    print(f'{"devices":<14}{", ".join([*names, f"CPU ({torch.get_num_threads()} threads)"])}')
    print(f'{"backend":<14}{"nccl" if gpus else "gloo"}')
    if not gpus and _driver_sees_a_gpu():
        yield (
            f'The driver has a GPU that torch (built for CUDA {torch.version.cuda}) cannot use. '
            'Install the build of torch for the CUDA version that nvidia-smi shows.'
        )


def _warnings() -> Iterator[str]:
    if all(any(metadata.distributions(name=name)) for name in ('mmcv', 'mmcv-lite')):
        yield (
            'mmcv and mmcv-lite share one folder and have overwritten each other. Run: '
            'pip uninstall -y mmcv mmcv-lite, then install one of them.'
        )
    if os.path.isdir('/dev/shm') and shutil.disk_usage('/dev/shm').total < _LEAST_SHARED_MEMORY:
        yield '/dev/shm is under 1 GiB, which loader workers can exhaust. Enlarge it (--shm-size).'


def run(args: argparse.Namespace) -> int:
    print(f'{"vlc_mm":<14}{__version__}\n{"python":<14}{platform.python_version()}')
    problems = list(_import_problems()) or list(_device_problems())
    print(f'{"patches":<14}{", ".join(sorted(active_patches)) or "none"}')
    for warning in _warnings():
        print(f'warning: {warning}')
    for problem in problems:
        print(f'problem: {problem}')
    if not problems:
        print('The install works.')
    return int(bool(problems))
