"""Predicting in fewer bits."""

import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from vlc_mm.engine.mixed_precision import has_native_bf16
from vlc_mm.errors import InputError
from vlc_mm.models import SigLIPEncoder
from vlc_mm.models.backbones.transformer import Transformer

PRECISIONS = ('float32', 'bfloat16', 'float16', 'int8')


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes, and each row's step."""
    step = rows.abs().amax(dim=1, keepdim=True).clamp_(min=1e-12) / 127
    return (rows / step).round_().to(torch.int8), step


class Int8Linear(nn.Module):
    """Each token and each output has its own scale, so a result does not depend on its batch."""

    weight: Tensor
    step: Tensor
    bias: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, step = _quantised(linear.weight.detach())
        self.register_buffer('weight', weight.T.contiguous())
        self.register_buffer('step', step[:, 0])
        self.register_buffer('bias', linear.bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        tokens, step = _quantised(x.flatten(0, -2))
        out = torch._int_mm(tokens, self.weight).float().mul_(step)
        return torch.addcmul(self.bias, out, self.step, out=out).unflatten(0, x.shape[:-1])


def _to_int8(model: nn.Module) -> None:
    try:
        Int8Linear(nn.utils.skip_init(nn.Linear, 8, 8))(torch.ones(1, 8))
    except (RuntimeError, AttributeError) as error:
        raise InputError(f'torch {torch.__version__} has no int8 on a CPU. Upgrade it.') from error
    stacks = [module for module in model.modules() if isinstance(module, Transformer)]
    siglips = [module for module in model.modules() if isinstance(module, SigLIPEncoder)]
    for towers in (backbone.towers for backbone in siglips):
        for part in (*towers.vision_model.encoder.modules(), *towers.text_model.encoder.modules()):
            for name, layer in part.named_children():
                if isinstance(layer, nn.Linear):
                    setattr(part, name, Int8Linear(layer))
    if not stacks and not siglips:
        raise InputError("int8 serves VLC's transformer, which this model lacks. Use float32.")
    for stack in stacks:
        for block in stack.blocks:
            # The last block takes its queries, keys and values apart.
            for name in ('qkv', 'proj', 'fc1', 'fc2')[block is stack.blocks[-1] :]:
                setattr(block, name, Int8Linear(getattr(block, name)))


def _cpu_emulates(precision: str) -> bool:
    if precision == 'int8':
        return not getattr(torch.cpu, '_is_vnni_supported', bool)()
    if precision == 'float16':
        return not getattr(torch.cpu, '_is_amx_fp16_supported', bool)()
    return precision == 'bfloat16' and not has_native_bf16('cpu')


def set_precision(model: nn.Module, precision: str, device: torch.device) -> None:
    if precision not in PRECISIONS:
        raise InputError(f'The precision is {precision!r}. Use one of {PRECISIONS}.')
    if precision == 'int8':
        if device.type != 'cpu':
            raise InputError('int8 runs on a CPU. On a GPU, use bfloat16 or float16.')
        _to_int8(model)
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


def computing_in(precision: str, device: torch.device) -> AbstractContextManager:
    half = precision in ('bfloat16', 'float16')
    return torch.autocast(device.type, getattr(torch, precision)) if half else nullcontext()
