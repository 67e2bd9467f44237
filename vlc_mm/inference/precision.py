"""Convert a model's weights for faster inference in bfloat16, float16 or int8."""

import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from vlc_mm.engine.mixed_precision import has_native_bf16
from vlc_mm.errors import InputError
from vlc_mm.models import SigLIPEncoder
from vlc_mm.models.backbones.transformer import Transformer

PRECISIONS = ('float32', 'bfloat16', 'float16', 'int8')


def _choose_float_dtype(precision: str) -> torch.dtype:
    """Return the dtype of attention and of the layers' outputs at a precision."""
    if precision != 'int8':
        return getattr(torch, precision)
    # In float32, attention would take longer than all the int8 layers.
    return torch.bfloat16 if has_native_bf16('cpu') else torch.float32


def autocast_to(precision: str, device: torch.device) -> AbstractContextManager:
    """Return the context in which a model must run after `set_precision`."""
    dtype = _choose_float_dtype(precision)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def _quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values `(N, C)` and steps `(N, 1)` whose product approximates `rows`."""
    step = rows.abs().amax(dim=1, keepdim=True).clamp_(min=1e-12) / 127
    # In bfloat16, the greatest value can round to 128.
    return (rows / step).round_().clamp_(-127, 127).to(torch.int8), step


class Int8Linear(nn.Module):
    """A replacement for a trained `nn.Linear` that multiplies in int8, on a CPU.

    Each token and each output channel has its own quantization step, so a sample's result does
    not depend on the rest of its batch.
    """

    weight: Tensor
    step: Tensor
    bias: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, step = _quantize_rows(linear.weight.detach())
        dtype = _choose_float_dtype('int8')
        self.register_buffer('weight', weight.T.contiguous())
        self.register_buffer('step', step[:, 0].to(dtype))
        self.register_buffer('bias', linear.bias.detach().to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        """Map `(..., in_features)` to `(..., out_features)`, in the dtype of `bias`."""
        tokens, step = _quantize_rows(x.flatten(0, -2))
        out = torch._int_mm(tokens, self.weight).to(self.step.dtype).mul_(step.to(self.step.dtype))
        return torch.addcmul(self.bias, out, self.step, out=out).unflatten(0, x.shape[:-1])


def _replace_linears(root: nn.Module, keep: object = None) -> None:
    """Replace each `nn.Linear` under `root`, except `keep`, with an `Int8Linear`."""
    for parent in root.modules():
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear) and layer is not keep:
                setattr(parent, name, Int8Linear(layer))


def _quantize_model(model: nn.Module) -> None:
    """Convert the linear layers of a model's transformer blocks to int8."""
    try:
        Int8Linear(nn.utils.skip_init(nn.Linear, 8, 8))(torch.ones(1, 8))
    except (RuntimeError, AttributeError) as error:
        raise InputError(f'torch {torch.__version__} has no int8 on a CPU. Upgrade it.') from error
    for module in model.modules():
        if isinstance(module, Transformer):
            # The last block slices its qkv weight, to compute only the queries that are needed.
            _replace_linears(module.blocks, keep=module.blocks[-1].qkv)
        elif isinstance(module, SigLIPEncoder):
            _replace_linears(module.towers.vision_model.encoder)
            _replace_linears(module.towers.text_model.encoder)
    if not any(isinstance(module, Int8Linear) for module in model.modules()):
        raise InputError('int8 needs a VLC or SigLIP encoder, and there is none. Use float32.')


def _cpu_emulates(precision: str) -> bool:
    # Older versions of torch lack these private probes, and `bool()` then answers False.
    if precision == 'int8':
        return not getattr(torch.cpu, '_is_vnni_supported', bool)()
    if precision == 'float16':
        return not getattr(torch.cpu, '_is_amx_fp16_supported', bool)()
    return precision == 'bfloat16' and not has_native_bf16('cpu')


def set_precision(model: nn.Module, precision: str, device: torch.device) -> None:
    """Convert the linear layers of a model's transformers to `precision`, in place.

    The model must then run under `autocast_to`. A CPU that has no instructions for the precision
    gets a warning.

    Raises:
        InputError: If the precision is unknown, or is int8 and the device or model cannot use it.
    """
    if precision not in PRECISIONS:
        raise InputError(f'The precision is {precision!r}. Use one of {PRECISIONS}.')
    if precision == 'int8':
        if device.type != 'cpu':
            raise InputError('int8 runs on a CPU. On a GPU, use bfloat16 or float16.')
        _quantize_model(model)
    elif precision != 'float32':
        # Autocast would convert these again for every batch.
        for stack in (module for module in model.modules() if isinstance(module, Transformer)):
            for layer in (module for module in stack.modules() if isinstance(module, nn.Linear)):
                layer.to(getattr(torch, precision))
    if device.type == 'cpu' and _cpu_emulates(precision):
        warnings.warn(
            f'This CPU may only emulate {precision}, which is many times slower than float32.',
            stacklevel=1,
        )
