"""A cheap step and the linear layer after it, which keep only the step's input for the gradient.

They serve a CPU, where fresh memory costs more than doing the step, and the weight's cast, again.
On a GPU, the extra pass would cost time and the memory is seldom short.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from vlc_mm.compat.old_torch import cpu_autocast_dtype, is_compiling

_LEAST_VALUES = 2**20


def _is_plain(layer: Any) -> bool:
    hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    return type(layer) in (nn.Linear, nn.LayerNorm) and not hooked and layer.weight.requires_grad


def pays(inputs: Tensor, *layers: nn.Module) -> bool:
    """A layer that is wrapped or hooked, as by LoRA, must be called."""
    if inputs.device.type != 'cpu' or not inputs.requires_grad or is_compiling():
        return False
    return inputs.numel() >= _LEAST_VALUES and all(map(_is_plain, layers))


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # Autocast's own cast would be cached, and so kept.
    dtype = cpu_autocast_dtype() or weight.dtype
    return F.linear(inputs, weight.to(dtype), bias.to(dtype))


def _linear_gradients(grad: Tensor, inputs: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    rows, weight = grad.flatten(0, -2), weight.to(grad.dtype)
    return grad @ weight, rows.T @ inputs.flatten(0, -2).to(grad.dtype), rows.sum(dim=0)


class _GeluLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _linear(F.gelu(x), weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, weight = ctx.saved_tensors
        inner, *own = _linear_gradients(grad, F.gelu(x), weight)
        return torch.ops.aten.gelu_backward.grad_input(inner, x, grad_input=inner), *own


class _NormLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x, *parameters[:3])
        ctx.eps, (gain, shift, weight, bias) = eps, parameters
        return _linear(F.layer_norm(x, x.shape[-1:], gain, shift, eps), weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, gain, shift, weight = ctx.saved_tensors
        normed, *moments = torch.native_layer_norm(x, x.shape[-1:], gain, shift, ctx.eps)
        inner, *own = _linear_gradients(grad, normed, weight)
        of_x, *of_norm = torch.ops.aten.native_layer_norm_backward(
            inner.to(x.dtype), x, x.shape[-1:], *moments, gain, shift, [True] * 3
        )
        return of_x, None, *of_norm, *own


def gelu_linear(x: Tensor, linear: nn.Linear) -> Tensor:
    return _GeluLinear.apply(x, linear.weight, linear.bias)


def norm_linear(x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> Tensor:
    return _NormLinear.apply(x, norm.eps, norm.weight, norm.bias, linear.weight, linear.bias)
