"""A CUDA device that computes on the CPU, refuses what CUDA refuses, and notes the host's waits.

`install` changes torch for good, so call it in a process of its own. Tensors then report the device
'cuda:0', and so get CUDA's autocast rules, its fused optimizer and our own GPU paths. NCCL, DDP,
cuDNN and Triton do not run, and nothing here says how fast a GPU is.
"""

import ctypes
import sys
import traceback
from pathlib import Path

import mmengine.device.utils
import mmengine.runner.runner
import torch
from torch.nn import functional as F
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_flatten, tree_map_only

aten = torch.ops.aten
DEVICE = torch.device('cuda', 0)
# `_claim_context` depends on how this release lays out a C++ class.
IS_SUPPORTED = (
    sys.platform == 'linux' and torch.__version__.startswith('2.14.') and bool(torch.version.cuda)
)

waits: list[str] = []  # For each time that the host would wait for the device: why, and where.
attention_shapes: set[tuple] = set()  # Of each call: (batch, queries, keys, has a mask, dtype).


class CudaTensor(torch.Tensor):
    """A tensor that claims to be on the GPU. Its values are in `on_host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_host):
        layout = dict(strides=on_host.stride(), storage_offset=on_host.storage_offset())
        tensor = cls._make_wrapper_subclass(
            cls, on_host.shape, dtype=on_host.dtype, device=DEVICE, **layout
        )
        tensor.on_host = on_host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    # With these two, `Module.to` swaps a parameter's contents and keeps the object.
    def __tensor_flatten__(self):
        return ['on_host'], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return CudaTensor(parts['on_host'])

    # torch refuses the methods below for any subclass, or would read the device's memory.
    def __repr__(self):
        return f'CudaTensor({self.on_host})'

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)


def _find_caller():
    """Name the innermost function of vlc_mm or OpenMMLab on the stack."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get('__name__', '')
        if module.startswith(('vlc_mm', 'mm')):
            return f'{module}.{frame.f_code.co_name}'
    return 'a test'


def _note_wait(reason):
    waits.append(f'{reason} in {_find_caller()}')


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, CudaTensor)


# The result of these, or its size, is needed on the host.
_READING = {
    *(aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.bincount),
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def _check_copy(source, to_device, non_blocking):
    if isinstance(source, CudaTensor) and not to_device:
        if non_blocking:
            raise RuntimeError(f'{_find_caller()} could read a copy before it has arrived')
        _note_wait('a copy to the host')
    elif _is_on_host(source) and to_device and not non_blocking:
        _note_wait('a blocking copy to the device')


def _check_operands(operator, args, kwargs):
    """Raise as CUDA does if an operator mixes devices, and note if it would wait."""
    name = operator.overloadpacket
    operands, _ = tree_flatten((args, kwargs))
    if name in _INDEXING and isinstance(args[0], CudaTensor):
        indices = [index for index in args[1] if index is not None]
        if any(index.dtype == torch.bool or _is_on_host(index) for index in indices):
            _note_wait('indexing by a mask or from the host')
        operands = args[2:3]
    elif name is aten._pack_padded_sequence:
        operands = []  # Its lengths belong on the host.
    elif name in _READING or operator is aten.repeat_interleave.Tensor:
        _note_wait(name.__name__)
    # A CPU scalar may be read, like a Python number, but not written.
    writes_to_host = operator._schema.is_mutable and _is_on_host(args[0])
    if writes_to_host or any(_is_on_host(operand) and operand.ndim for operand in operands):
        raise RuntimeError(
            f'Expected all tensors to be on the same device: {operator} in {_find_caller()}'
        )


def _run_on_host(operator, args, kwargs):
    args, kwargs = tree_map_only(CudaTensor, lambda tensor: tensor.on_host, (args, kwargs))
    if kwargs.get('device') is not None:
        kwargs['device'] = torch.device('cpu')
    with torch._C._DisableAutocast():
        return _CUDA_KERNELS.get(operator.overloadpacket, operator)(*args, **kwargs)


def _dispatch(operator, args, kwargs):
    from_device = any(isinstance(leaf, CudaTensor) for leaf in tree_flatten((args, kwargs))[0])
    target = kwargs.get('device')
    to_device = from_device if target is None else target.type == 'cuda'
    if not (from_device or to_device):
        return operator(*args, **kwargs)
    if operator is aten.copy_.default:
        _check_copy(args[1], isinstance(args[0], CudaTensor), non_blocking=any(args[2:]))
    elif operator.overloadpacket in (aten._to_copy, aten.to):
        _check_copy(args[0], to_device, kwargs.get('non_blocking'))
    elif from_device:
        _check_operands(operator, args, kwargs)

    result = _run_on_host(operator, args, kwargs)
    if torch.Tag.inplace_view in operator.tags:
        return _python_dispatch.return_and_correct_aliasing(
            operator, args, kwargs, CudaTensor(result)
        )
    if operator._schema.is_mutable and isinstance(result, torch.Tensor):
        return kwargs.get('out', args[0])
    if operator.overloadpacket is aten._pack_padded_sequence:
        return CudaTensor(result[0]), result[1]
    return tree_map_only(torch.Tensor, CudaTensor, result) if to_device else result


class _Mode(_python_dispatch.TorchDispatchMode):
    """Catches the operators that put a first tensor on the device."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


# Operators that the CPU lacks, or has in fewer dtypes. A recurrent cell passes its inputs to the
# backward pass as its workspace, and that pass differentiates the plain equations.


def _differentiate(function, inputs, output_gradients):
    with torch._C._ForceDispatchKeyGuard(*_OUTER_KEYS), torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        pairs = zip(function(*inputs), output_gradients, strict=True)
        total = sum((output * gradient).sum() for output, gradient in pairs if gradient is not None)
        return torch.autograd.grad(total, inputs)


def _lstm_equations(gates, cell):
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _lstm_cell(input_gates, hidden_gates, cell, input_bias, hidden_bias):
    if input_gates.dtype == torch.bfloat16:  # As in older versions of torch.
        raise RuntimeError("_thnn_fused_lstm_cell_cuda is not implemented for 'BFloat16'")
    gates = input_gates + hidden_gates + input_bias + hidden_bias
    return *_lstm_equations(gates, cell), gates


def _lstm_cell_backward(hidden_gradient, cell_gradient, cell, _, gates, has_bias):
    gradients = _differentiate(_lstm_equations, [gates, cell], [hidden_gradient, cell_gradient])
    return *gradients, gradients[0].sum(dim=0)


def _gru_equations(input_gates, hidden_gates, hidden):
    reset, update, _ = (input_gates + hidden_gates).sigmoid().chunk(3, dim=1)
    candidate = (input_gates.chunk(3, dim=1)[2] + reset * hidden_gates.chunk(3, dim=1)[2]).tanh()
    return [candidate.lerp(hidden, update)]


def _gru_cell(input_gates, hidden_gates, hidden, input_bias, hidden_bias):
    inputs = [input_gates + input_bias, hidden_gates + hidden_bias, hidden]
    return *_gru_equations(*inputs), torch.cat(inputs, dim=1)


def _gru_cell_backward(gradient, workspace, has_bias):
    inputs = workspace.split(3 * gradient.shape[1], dim=1)
    gradients = _differentiate(_gru_equations, inputs, [gradient])
    return *gradients, gradients[0].sum(dim=0), gradients[1].sum(dim=0)


def _widening(softmax):
    return lambda x, dim, to_float: softmax(x.float() if to_float else x, dim, False)


def _narrowing(backward):
    return lambda gradient, y, dim, dtype: backward(gradient, y, dim, gradient.dtype).to(dtype)


_OUTER_KEYS = []
_CUDA_KERNELS = {
    aten._thnn_fused_lstm_cell: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl: _lstm_cell_backward,
    aten._thnn_fused_gru_cell: _gru_cell,
    aten._thnn_fused_gru_cell_backward: _gru_cell_backward,
    aten._softmax: _widening(aten._softmax),
    aten._log_softmax: _widening(aten._log_softmax),
    aten._softmax_backward_data: _narrowing(aten._softmax_backward_data),
    aten._log_softmax_backward_data: _narrowing(aten._log_softmax_backward_data),
}


def _require_fused_kernel(query, key, value, mask):
    """Raise unless both the cuDNN and the memory-efficient kernel would take these inputs.

    The conditions are those of torch's sdp_utils.cpp. Flash attention also refuses any mask.
    """
    inputs = [query, key, value]
    conditions = {
        'four axes': all(tensor.ndim == 4 for tensor in inputs),
        'one batch size and number of heads': len({tensor.shape[:2] for tensor in inputs}) == 1,
        'heads of up to 128, in steps of 8': query.shape[-1] in range(8, 129, 8),
        'a last axis of stride 1': all(tensor.stride(-1) == 1 for tensor in inputs),
        'a constant mask of 2 or 4 axes': mask is None
        or (mask.ndim in (2, 4) and not mask.requires_grad),
    }
    if unmet := [name for name, holds in conditions.items() if not holds]:
        raise RuntimeError(f'Fused attention needs {unmet[0]}, in {_find_caller()}')


def _simulate_attention(on_cpu):
    """Replace `scaled_dot_product_attention`, which asks the driver which kernel to use."""

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        if not query.is_cuda:
            return on_cpu(query, key, value, attn_mask, dropout_p, is_causal, **options)
        _require_fused_kernel(query, key, value, attn_mask)
        is_cast = torch.is_autocast_enabled('cuda')
        dtype = torch.get_autocast_dtype('cuda') if is_cast else query.dtype
        sizes = len(query), query.shape[2], key.shape[2]
        attention_shapes.add((*sizes, attn_mask is not None, str(dtype)))
        inputs = [tensor.to(dtype) for tensor in (query, key, value)]
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = inputs[0].new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
        with torch.autocast('cuda', enabled=False):
            return aten._scaled_dot_product_flash_attention_for_cpu(
                *inputs, dropout_p, is_causal, attn_mask=attn_mask, scale=options.get('scale')
            )[0]

    return attend


def _claim_context():
    """Make `CUDAHooks::hasPrimaryContext` say yes. The backward pass calls it from C++.

    It would ask the driver. The hooks get a copy of their virtual table, in which that entry points
    to `isBuilt` instead.
    """
    header, is_built, has_primary_context, entries = 2, 2, 4, 128
    library = ctypes.CDLL(str(Path(torch.__file__).with_name('lib') / 'libtorch_cpu.so'))
    get_hooks = library['_ZN2at6detail12getCUDAHooksEv']
    get_hooks.restype = ctypes.POINTER(ctypes.c_size_t)
    hooks, offset = get_hooks(), header * ctypes.sizeof(ctypes.c_size_t)
    table_type = ctypes.c_size_t * (header + entries)
    table = table_type(*table_type.from_address(hooks[0] - offset))
    table[header + has_primary_context] = table[header + is_built]
    hooks[0] = ctypes.addressof(table) + offset
    _claim_context.table = table  # It must outlive this call.


def _answer(value):
    return lambda *args, **kwargs: value


def install():
    """Give this process an H100."""
    from torch.optim.optimizer import _foreach_supported_types

    answers = dict(is_available=True, device_count=1, current_device=0, max_memory_allocated=0)
    answers.update(get_device_name='NVIDIA H100 80GB HBM3', get_device_capability=(9, 0))
    answers.update(is_bf16_supported=True, is_current_stream_capturing=False)
    answers.update(dict.fromkeys(['_lazy_init', 'set_device', 'reset_peak_memory_stats']))
    answers.update(dict.fromkeys(['manual_seed', 'manual_seed_all']))
    for name, value in answers.items():
        setattr(torch.cuda, name, _answer(value))
    torch.cuda.synchronize = lambda *args: _note_wait('synchronize')
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.backends.cudnn.enabled = False
    F.scaled_dot_product_attention = _simulate_attention(F.scaled_dot_product_attention)
    _foreach_supported_types.append(CudaTensor)
    mmengine.device.utils.DEVICE = 'cuda'
    mmengine.runner.runner.collect_env = dict

    torch._C._ensureCUDADeviceGuardSet()  # A guard that does nothing, as fake tensors use.
    torch._C._set_only_lift_cpu_tensors(True)  # So `torch.tensor(..., device=...)` is dispatched.
    torch.autograd.set_multithreading_enabled(False)
    _claim_context()
    _OUTER_KEYS[:] = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )
    _Mode().__enter__()
