"""MMEngine's `AmpOptimWrapper` refuses a CPU, and never chooses the precision by device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmpretrain.registry import OPTIM_WRAPPERS

from vlc_mm.compat.old_torch import grad_scaler
from vlc_mm.errors import InputError

_DTYPES = {name: getattr(torch, name) for name in ('bfloat16', 'float16', 'float32')}


def has_native_bf16(device: str) -> bool:
    if device == 'cuda':
        return torch.version.hip is not None or torch.cuda.get_device_capability()[0] >= 8
    probes = ('_is_amx_tile_supported', '_is_avx512_bf16_supported')
    return device == 'cpu' and any(getattr(torch.cpu, probe, bool)() for probe in probes)


def choose_dtype(dtype: str | None, device: str) -> torch.dtype:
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
    """Autocast on any device, with loss scaling for fp16 alone.

    Args:
        dtype: 'auto' for the fastest precision that the device has, None for half precision even
            where it is emulated, or 'bfloat16', 'float16' or 'float32'.
        loss_scale: 'dynamic', a fixed scale, or the arguments of `torch.amp.GradScaler`.
    """

    def __init__(
        self, dtype: str | None = None, loss_scale: str | float | dict = 'dynamic', **kwargs: Any
    ) -> None:
        OptimWrapper.__init__(self, **kwargs)
        self.device_type = get_device()
        self.cast_dtype = choose_dtype(dtype, self.device_type)
        fixed = float(loss_scale) if isinstance(loss_scale, int | float) else None
        options = dict(loss_scale) if isinstance(loss_scale, dict) else {}
        if fixed is not None:
            options['init_scale'] = fixed
        options['enabled'] = self.cast_dtype == torch.float16
        self._scale_update_param = fixed
        self.loss_scaler = grad_scaler(self.device_type, **options)

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        enabled = self.cast_dtype != torch.float32
        with (
            OptimWrapper.optim_context(self, model),
            torch.autocast(self.device_type, self.cast_dtype if enabled else None, enabled),
        ):
            yield

    def load_state_dict(self, state_dict: dict) -> None:
        # A run in bf16 saves an empty scaler state, which an fp16 scaler would refuse.
        super().load_state_dict({k: v for k, v in state_dict.items() if v or k != 'loss_scaler'})
