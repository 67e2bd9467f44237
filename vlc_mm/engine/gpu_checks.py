"""Stops a job that cannot use its GPUs. MMEngine would run it on the CPU without a word."""

import os
import shutil
import socket
import subprocess
import warnings
from contextlib import suppress

import torch
from mmengine.device import get_device
from mmengine.dist import get_comm_device
from torch import distributed

from vlc_mm.errors import InputError

_VISIBLE_DEVICES = ('CUDA_VISIBLE_DEVICES', 'HIP_VISIBLE_DEVICES', 'ROCR_VISIBLE_DEVICES')
# What each variable holds when it grants no GPU. Older Slurms write 'NoDevFiles', and NVIDIA's
# container images say 'all' even on a machine that has none.
_NO_GPU = {
    **dict.fromkeys(_VISIBLE_DEVICES, ('', '-1', 'NoDevFiles')),
    'SLURM_GPUS_ON_NODE': ('', '0'),
    'SLURM_STEP_GPUS': ('',),
    'SLURM_JOB_GPUS': ('',),
    'NVIDIA_VISIBLE_DEVICES': ('', 'all', 'none', 'void'),
}
_REMEDY = (
    'Install a build of torch that supports this GPU and the CUDA version that nvidia-smi shows '
    "(https://pytorch.org/get-started). To run on the CPU, set CUDA_VISIBLE_DEVICES=''."
)


def _are_gpus_hidden() -> bool:
    return any(os.environ.get(name) in _NO_GPU[name] for name in _VISIBLE_DEVICES)


def _find_allotment() -> str | None:
    """Return the variable, with its value, by which this process was given GPUs."""
    names = (name for name in _NO_GPU if os.environ.get(name, '') not in _NO_GPU[name])
    return next((f'{name}={os.environ[name]}' for name in names), None)


def _driver_sees_a_gpu() -> bool:
    if shutil.which('nvidia-smi'):
        with suppress(OSError, subprocess.SubprocessError):
            return b'GPU ' in subprocess.check_output(['nvidia-smi', '-L'], timeout=30)
    return False


def _describe_failure(error: Exception) -> str:
    built_for = f' for CUDA {torch.version.cuda}' if torch.version.cuda else ''
    reason = str(error).strip().partition('\n')[0]
    return f'on {socket.gethostname()}, torch {torch.__version__}{built_for} says: {reason}'


def _explain_missing_gpu() -> str:
    """Ask torch why it has no GPU. `is_available` keeps the reason to itself."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return _describe_failure(error)
    return _describe_failure(RuntimeError('no device is available'))


def require_allotted_gpus(strict: bool = False) -> None:
    """Raise `InputError` if this process was given GPUs, and torch finds none.

    It creates no CUDA context, so a rank may call it before it has chosen its device.

    Args:
        strict: Also refuse to leave idle a GPU that only the driver lists. Otherwise that gets a
            warning. In a Slurm job it gets neither, since such a GPU is another job's.
    """
    if get_device() != 'cpu' or _are_gpus_hidden():
        return
    if allotment := _find_allotment():
        reason = _explain_missing_gpu()
        raise InputError(f'The job was given GPUs ({allotment}), but {reason}. {_REMEDY}')
    if 'SLURM_JOB_ID' not in os.environ and _driver_sees_a_gpu():
        message = f'The driver lists a GPU, but {_explain_missing_gpu()}. {_REMEDY}'
        if strict:
            raise InputError(message)
        warnings.warn(f'Running on the CPU. {message}', stacklevel=1)


def require_working_gpu(index: int | None = None) -> None:
    """Raise `InputError` unless kernels run on a CUDA device, by default the current one.

    torch reports a GPU as available even if it was built without code for that GPU.
    """
    try:
        ones = torch.ones(8, 8, device='cuda' if index is None else f'cuda:{index}')
        (ones @ ones).sum().item()
    except RuntimeError as error:
        remedy = 'Check in nvidia-smi that no other job holds it. If none does:'
        raise InputError(
            f'A GPU cannot run a kernel: {_describe_failure(error)}. {remedy} {_REMEDY}'
        ) from error


def require_working_group() -> None:
    """Raise `InputError` unless an all-reduce works. Every rank must call this."""
    try:
        total = torch.ones(1, device=get_comm_device())
        distributed.all_reduce(total)  # MMEngine's would skip a group of one.
        total.item()  # NCCL reports a failure only to a host that waits.
    except RuntimeError as error:
        raise InputError(
            f'The first all-reduce failed: {_describe_failure(error)}. NCCL_DEBUG=INFO shows why. '
            "Each rank needs a GPU of its own, and access to its node's others. In Slurm, ask for "
            '--gres=gpu:N and not --gpus-per-task, or give srun --gres-flags=allow-task-sharing.'
        ) from error
