"""Mixed-precision training on any device, in a precision that suits the device.

MMEngine's `AmpOptimWrapper` does not support a CPU, and does not choose the precision by device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmpretrain.registry import OPTIM_WRAPPERS

from vlc_mm.compat.old_torch import make_grad_scaler
from vlc_mm.errors import InputError

_DTYPES = {name: getattr(torch, name) for name in ('bfloat16', 'float16', 'float32')}


def has_native_bf16(device: str) -> bool:
    """Return whether a device type, such as 'cuda' or 'cpu', computes bfloat16 in hardware."""
    if device == 'cuda':
        return torch.version.hip is not None or torch.cuda.get_device_capability()[0] >= 8
    probes = ('_is_amx_tile_supported', '_is_avx512_bf16_supported')
    return device == 'cpu' and any(getattr(torch.cpu, name, lambda: False)() for name in probes)


def choose_dtype(dtype: str | None, device: str) -> torch.dtype:
    """Resolve the `dtype` argument of `MixedPrecisionOptimWrapper` for a device type."""
    if dtype in _DTYPES:
        return _DTYPES[dtype]
    if dtype not in (None, 'auto'):
        raise InputError(f"optim_wrapper.dtype is {dtype!r}. Use 'auto' or one of {[*_DTYPES]}.")
    if has_native_bf16(device):
        return torch.bfloat16
    if device == 'cuda':
        return torch.float16
    # Emulated bf16 is several times slower than fp32, so only an explicit request gets it.
    return torch.float32 if dtype == 'auto' else torch.bfloat16


@OPTIM_WRAPPERS.register_module()
class MixedPrecisionOptimWrapper(AmpOptimWrapper):
    """An optimizer wrapper for mixed-precision training on a GPU or a CPU.

    The loss is scaled only in float16. On a GPU, validation and testing use the training precision.
    Set `fp16=False` in `val_cfg` or `test_cfg` to force float32, or `fp16=True` to force half
    precision. On a CPU, they use float32 by default.

    Args:
        dtype: 'bfloat16', 'float16', 'float32', 'auto' or None. 'auto' chooses bfloat16 if the
            hardware supports it, and otherwise float16 on a GPU and float32 on a CPU. None, which
            `--amp` sets, is like 'auto' but uses bfloat16 even on a CPU that must emulate it.
        loss_scale: 'dynamic', a fixed scale, or the arguments of `torch.amp.GradScaler`.
        **kwargs: Arguments of MMEngine's `OptimWrapper`, such as `clip_grad`.
    """

    def __init__(
        self, dtype: str | None = None, loss_scale: str | float | dict = 'dynamic', **kwargs: Any
    ) -> None:
        OptimWrapper.__init__(self, **kwargs)
        self.device_type = get_device()
        self.cast_dtype = choose_dtype(dtype, self.device_type)
        fixed_scale = float(loss_scale) if isinstance(loss_scale, int | float) else None
        options = dict(loss_scale) if isinstance(loss_scale, dict) else {}
        if fixed_scale is not None:
            options['init_scale'] = fixed_scale
        options['enabled'] = self.cast_dtype == torch.float16
        self._scale_update_param = fixed_scale
        self.loss_scaler = make_grad_scaler(self.device_type, **options)

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        """Enter MMEngine's context for a training step, and autocast unless in float32."""
        enabled = self.cast_dtype != torch.float32
        autocast = torch.autocast(self.device_type, self.cast_dtype if enabled else None, enabled)
        with OptimWrapper.optim_context(self, model), autocast:
            yield

    def load_state_dict(self, state_dict: dict) -> None:
        """Load the state. A bfloat16 run's empty scaler state is dropped, as float16 refuses it."""
        super().load_state_dict({k: v for k, v in state_dict.items() if v or k != 'loss_scaler'})
