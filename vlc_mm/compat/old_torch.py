"""Newer torch features, with fallbacks down to torch 2.1, to which many clusters are pinned."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from vlc_mm.errors import InputError

# `torch.__version__` compares as a version, and not as text.
FUSED_ADAMW_DEVICES = {'cuda', 'cpu'} if torch.__version__ >= '2.4' else {'cuda'}
is_compiling = getattr(torch.compiler, 'is_compiling', None) or torch._utils.is_compiling


def force_eager() -> AbstractContextManager:
    """Return a context in which compiled code runs eagerly. Before torch 2.6 it does nothing."""
    stance = getattr(torch.compiler, 'set_stance', None)
    return stance('force_eager') if stance else nullcontext()


def force_math_attention() -> AbstractContextManager:
    """Return a context in which `scaled_dot_product_attention` uses its plain math kernel."""
    if torch.__version__ < '2.3':
        return torch.backends.cuda.sdp_kernel(enable_flash=False, enable_mem_efficient=False)
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return sdpa_kernel(SDPBackend.MATH)


def make_grad_scaler(device: str, **options: Any) -> Any:
    """Create a `GradScaler` for a device type. `options` must include `enabled`."""
    if hasattr(torch.amp, 'GradScaler'):
        return torch.amp.GradScaler(device, **options)
    if options['enabled'] and device != 'cuda':
        raise InputError(
            f'torch {torch.__version__} scales float16 losses on a GPU alone. '
            "Set optim_wrapper.dtype to 'bfloat16', or use torch 2.3 or later."
        )
    return torch.cuda.amp.GradScaler(**options)
