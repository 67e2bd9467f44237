"""Check your installation, and suggest a fix if it is broken.

The command prints package versions and the active compatibility patches. It runs a small
computation on each GPU, and tests communication with an all-reduce. It exits with status 1 if it
finds a problem.
"""

import argparse
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib import import_module, metadata

from vlc_mm import __version__
from vlc_mm.compat.import_hooks import active_patches
from vlc_mm.compat.opencv import HeadlessNodeError
from vlc_mm.errors import InputError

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
# The loader workers of one GPU queue 16 micro-batches, of up to 256 images each.
_SHARED_GIB_PER_GPU = 2
_JOIN_SECONDS = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `vlc-mm doctor`."""
    parser.add_argument(
        '--launcher',
        choices=['none', 'pytorch', 'slurm'],
        default='none',
        help='the launcher that started this command. With pytorch or slurm, communication is '
        'tested between all the processes of the job (default: %(default)s)',
    )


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


def _check_gpus() -> list[str]:
    """Run a kernel on each GPU that this process may use, and return their descriptions."""
    import torch

    from vlc_mm.engine.gpu_checks import require_working_gpu

    if not torch.cuda.is_available():
        return []
    is_rank = torch.distributed.is_initialized()
    indices = [torch.cuda.current_device()] if is_rank else range(torch.cuda.device_count())
    for index in indices:
        require_working_gpu(index)
    gpus = map(torch.cuda.get_device_properties, indices)
    return [f'{gpu.name} ({gpu.total_memory >> 30} GiB)' for gpu in gpus]


def _check_devices(launcher: str) -> None:
    """Print the devices, after a kernel and an all-reduce. Raise `InputError` if either fails."""
    import torch
    from torch import distributed

    from vlc_mm.engine.gpu_checks import require_allotted_gpus, require_working_group
    from vlc_mm.engine.launcher import init_dist

    try:
        require_allotted_gpus(strict=True)
        if launcher != 'none':
            init_dist(launcher, timeout=_JOIN_SECONDS)
        gpus = _check_gpus()
        print(f'{"devices":<14}{", ".join([*gpus, f"CPU ({torch.get_num_threads()} threads)"])}')
        if launcher == 'none':
            backend = 'nccl' if gpus else 'gloo'
            distributed.init_process_group(
                backend, store=distributed.HashStore(), rank=0, world_size=1
            )
        require_working_group()
        ranks = distributed.get_world_size()
        print(f'{"backend":<14}{distributed.get_backend()}, all-reduce over {ranks} rank(s)')
        distributed.barrier()  # Old torch can hang if the group closes right after an all-reduce.
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


def _find_device_problem(launcher: str) -> str | None:
    try:
        _check_devices(launcher)
    except InputError as error:
        return str(error)
    except RuntimeError as error:
        reason = ' '.join(str(error).split())
        return (
            f'The process group cannot be set up ({reason}). Check that the nodes reach each '
            'other, and name their interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME.'
        )
    return None


def _find_warnings() -> Iterator[str]:
    if all(any(metadata.distributions(name=name)) for name in ('mmcv', 'mmcv-lite')):
        yield (
            'mmcv and mmcv-lite share one folder and have overwritten each other. Run: '
            'pip uninstall -y mmcv mmcv-lite, then install one of them.'
        )
    gpus = sys.modules['torch'].cuda.device_count() if 'torch' in sys.modules else 0
    needed = max(1, _SHARED_GIB_PER_GPU * gpus)
    if os.path.isdir('/dev/shm') and shutil.disk_usage('/dev/shm').total < needed << 30:
        yield (
            f'/dev/shm is under {needed} GiB, which loader workers can exhaust. Enlarge it '
            f'(in Docker, --shm-size={needed}g).'
        )


def run(args: argparse.Namespace) -> int:
    """Print the report, and return 1 if the install has a problem."""
    print(f'{"vlc_mm":<14}{__version__}\n{"python":<14}{platform.python_version()}')
    problem = _check_imports() or _find_device_problem(args.launcher)
    print(f'{"patches":<14}{", ".join(sorted(active_patches)) or "none"}')
    for warning in _find_warnings():
        print(f'warning: {warning}')
    print(f'problem: {problem}' if problem else 'The install works.')
    return 1 if problem else 0
