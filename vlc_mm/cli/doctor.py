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
# Each module, in the order of their dependencies, with the remedy if it does not import.
_REMEDIES = {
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
_MIN_SHARED_MEMORY = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: this command has no arguments."""


def _get_version(module: str) -> str:
    package = module.partition('.')[0]
    return getattr(import_module(package), '__version__', None) or metadata.version(package)


def _check_imports() -> str | None:
    """Print each module's version, up to the first that does not import. Return that problem."""
    for module, remedy in _REMEDIES.items():
        try:
            import_module(module)
        except HeadlessNodeError as error:
            return str(error)
        except Exception as error:
            reason = ' '.join(str(error).split())
            return f'{module} does not import ({type(error).__name__}: {reason}). Run: {remedy}'
        if not module.startswith('vlc_mm'):
            print(f'{module.partition(".")[0]:<14}{_get_version(module)}')
    return None


def _driver_sees_a_gpu() -> bool:
    if not shutil.which('nvidia-smi') or os.environ.get('CUDA_VISIBLE_DEVICES') == '':
        return False
    return 'GPU ' in subprocess.run(['nvidia-smi', '-L'], capture_output=True, text=True).stdout


def _check_devices() -> str | None:
    """Print the devices, and return a problem if torch cannot use a GPU that is present."""
    import torch

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = [f'{gpu.name} ({gpu.total_memory >> 30} GiB)' for gpu in gpus]
    print(f'{"devices":<14}{", ".join([*names, f"CPU ({torch.get_num_threads()} threads)"])}')
    print(f'{"backend":<14}{"nccl" if gpus else "gloo"}')
    if gpus or not _driver_sees_a_gpu():
        return None
    return (
        f'The driver has a GPU that torch (built for CUDA {torch.version.cuda}) cannot use. '
        'Install the build of torch for the CUDA version that nvidia-smi shows.'
    )


def _find_warnings() -> Iterator[str]:
    if all(any(metadata.distributions(name=name)) for name in ('mmcv', 'mmcv-lite')):
        yield (
            'mmcv and mmcv-lite share one folder and have overwritten each other. Run: '
            'pip uninstall -y mmcv mmcv-lite, then install one of them.'
        )
    if os.path.isdir('/dev/shm') and shutil.disk_usage('/dev/shm').total < _MIN_SHARED_MEMORY:
        yield '/dev/shm is under 1 GiB, which loader workers can exhaust. Enlarge it (--shm-size).'


def run(args: argparse.Namespace) -> int:
    """Print the report, and return 1 if the install has a problem."""
    print(f'{"vlc_mm":<14}{__version__}\n{"python":<14}{platform.python_version()}')
    problem = _check_imports() or _check_devices()
    print(f'{"patches":<14}{", ".join(sorted(active_patches)) or "none"}')
    for warning in _find_warnings():
        print(f'warning: {warning}')
    print(f'problem: {problem}' if problem else 'The install works.')
    return 1 if problem else 0
