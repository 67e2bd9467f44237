"""`vlc_mm.ops.decode_boxes` in ONNX, with the same arithmetic and the same choice among ties.

ONNX Script compiles these functions from their source. A tracer could not record their loops.
"""

# ONNX Script's tensor types do not declare the operators and shapes that its compiler accepts.
# mypy: disable-error-code="operator, index, type-arg, valid-type"

from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnxscript import BOOL, DOUBLE, FLOAT, INT64, UINT8, opset18, script

from vlc_mm.ops.box_criterion import LEAST_GAIN
from vlc_mm.ops.box_search import _PUSHES
from vlc_mm.ops.decoding import _FLOOR, MOST_TRIMMED, PEAKS_FLOOR
from vlc_mm.ops.exact_search import TIE

op: Any = opset18
OPSET = opset18.version
Found = tuple[INT64, DOUBLE]
_INFINITY = onnx.numpy_helper.from_array(np.array(np.inf))


@script(default_opset=op)
def _sigmoid(cosines: FLOAT) -> FLOAT:
    return op.Sigmoid(2.0 * cosines)


@script(default_opset=op)
def _rescaled(cosines: FLOAT) -> FLOAT:
    floor, span = op.Constant(value_float=_FLOOR), op.Constant(value_float=1 - 2 * _FLOOR)
    return op.Clip((_sigmoid(cosines) - floor) / span, 0.0, 1.0)


@script(default_opset=op)
def _min_max(cosines: FLOAT) -> FLOAT:
    values = _sigmoid(cosines)
    values = values - op.ReduceMin(values)
    span = op.ReduceMax(values)
    return op.Where(span > 1e-6, values / span, 0.0)


@script(default_opset=op)
def _relu(cosines: FLOAT) -> FLOAT:
    return op.Relu(cosines)


@script(default_opset=op)
def _above(values: FLOAT, floor: FLOAT) -> FLOAT:
    return op.Relu((values - floor) / (1.0 - floor))


@script(default_opset=op)
def _trimmed(cosines: FLOAT) -> FLOAT:
    values = _min_max(cosines)
    cells = op.Reshape(values, [-1])
    lowest, _ = op.TopK(cells, op.Shape(cells) / 4 + 1, largest=0)
    return _above(values, op.Min(2.0 * op.ReduceMax(lowest), op.Constant(value_float=MOST_TRIMMED)))


@script(default_opset=op)
def _peaks(cosines: FLOAT) -> FLOAT:
    return _above(_min_max(cosines), op.Constant(value_float=PEAKS_FLOOR))


_ACTIVATIONS = {
    'trimmed': _trimmed,
    'peaks': _peaks,
    'minmax': _min_max,
    'rescaled': _rescaled,
    'sigmoid': _sigmoid,
    'relu': _relu,
}


@script(default_opset=op)
def _count_to(end: INT64) -> INT64:
    return op.Range(0, op.Squeeze(end), 1)


@script(default_opset=op)
def _criterion(integral: DOUBLE, box: INT64, tightness: DOUBLE) -> DOUBLE:
    left, top, right, bottom = op.Split(box, num_outputs=4)
    upper, lower = op.Gather(integral, top), op.Gather(integral, bottom)
    strip = lower - upper
    inside = op.Gather(strip, right, axis=1) - op.Gather(strip, left, axis=1)
    area = op.Cast((right - left) * (bottom - top), to=DOUBLE.dtype)
    total = op.GatherND(integral, op.Shape(integral) - 1)
    return op.Squeeze(op.Where(area > 0.0, inside / (tightness * area + total), -1.0))


@script(default_opset=op)
def _maximum_sum_box(integral: DOUBLE, cost: DOUBLE, enough: DOUBLE) -> INT64:
    """The box that maximises (sum inside - `cost` * area), or the first that has `enough`."""
    rows, columns = op.Split(op.Shape(integral), num_outputs=2)
    ys, xs = _count_to(rows), _count_to(columns)
    net = integral - cost * op.Cast(op.Unsqueeze(ys, [1]) * xs, to=DOUBLE.dtype)
    tops, bottoms = op.Split(op.NonZero(op.Unsqueeze(ys, [1]) < ys), num_outputs=2)
    infinity = op.Constant(value=_INFINITY)

    # ONNX has no cummin, so one sweep from left to right carries every band's minimum.
    lowest = op.Expand(infinity, op.Shape(tops))
    gains = -lowest
    for x in range(op.Squeeze(columns)):
        column = op.Gather(net, x, axis=1)
        prefixes = op.Gather(column, bottoms) - op.Gather(column, tops)
        gains = op.Max(gains, prefixes - lowest)
        lowest = op.Min(lowest, prefixes)

    # Only the best band needs its edges, and it is small enough to try every pair of them.
    band = op.ArgMax(op.Min(gains, enough), axis=1, keepdims=0)
    top, bottom = op.Gather(tops[0], band), op.Gather(bottoms[0], band)
    prefix = op.Gather(net, bottom) - op.Gather(net, top)
    earlier = op.Where(xs < op.Unsqueeze(xs, [1]), prefix, infinity)
    by_right = op.Min(prefix - op.ReduceMin(earlier, [1], keepdims=0), enough)
    right = op.ArgMax(by_right, axis=1, keepdims=0)
    by_left = op.Min(op.Gather(prefix, right, axis=1) - op.Gather(earlier, right), enough)
    left = op.ArgMax(by_left, axis=1, keepdims=0, select_last_index=1)
    return op.Concat(left, top, right, bottom, axis=0)


def _constant(values: Any, dtype: type) -> onnx.TensorProto:
    """A literal would be rounded to float32."""
    return onnx.numpy_helper.from_array(np.array(values, dtype))


def _search(method: str, order: str, tightness: float) -> Any:
    """A function from an integral image and its whole box to the best box, in cells."""
    weight, least_gain = _constant(tightness, np.float64), _constant(LEAST_GAIN, np.float64)
    moves, tie = _constant([_PUSHES[edge] for edge in order], np.int64), _constant(TIE, np.float64)

    @script(default_opset=op)
    def better_of(integral: DOUBLE, box: INT64, best: DOUBLE, candidate: INT64) -> Found:
        score = _criterion(integral, candidate, op.Constant(value=weight))
        better = score > best * op.Constant(value=least_gain)
        return op.Where(better, candidate, box), op.Where(better, score, best)

    @script(default_opset=op)
    def exact(integral: DOUBLE, box: INT64, best: DOUBLE) -> Found:
        cost = best * op.Constant(value=weight)
        candidate = _maximum_sum_box(integral, cost, op.Constant(value=_INFINITY))
        box, best = better_of(integral, box, best, candidate)
        return box, best

    @script(default_opset=op)
    def push(integral: DOUBLE, box: INT64, best: DOUBLE) -> Found:
        for edge in range(4):
            candidate = box + op.Gather(op.Constant(value=moves), edge)
            box, best = better_of(integral, box, best, candidate)
        return box, best

    @script(default_opset=op)
    def first_of_equals(integral: DOUBLE, box: INT64, best: DOUBLE) -> INT64:
        least = best * op.Constant(value=tie)
        total = op.GatherND(integral, op.Shape(integral) - 1)
        first = _maximum_sum_box(integral, least * op.Constant(value=weight), least * total)
        return op.Where(best > 0.0, first, box)

    @script(default_opset=op)
    def as_found(integral: DOUBLE, box: INT64, best: DOUBLE) -> INT64:
        return op.Identity(box)

    improved, settled = {'exact': (exact, first_of_equals), 'push': (push, as_found)}[method]

    @script(default_opset=op)
    def search(integral: DOUBLE, box: INT64) -> INT64:
        best = _criterion(integral, box, op.Constant(value=weight))
        rising = op.Cast(1, to=BOOL.dtype)
        while rising:
            box, score = improved(integral, box, best)
            rising = score > best
            best = op.Identity(score)
        return settled(integral, box, best)

    return search


def box_decoder(
    activation: str, method: str, step: float, order: str, tightness: float, gain: float = 1.0
) -> onnx.ModelProto:
    """From `gain` times `affinity` and the size of `images` to `box`, xyxy in fractions."""
    activated, search = _ACTIVATIONS[activation], _search(method, order, tightness)
    pixels = _constant(step, np.float64)

    @script(default_opset=op)
    def decode(
        affinity: FLOAT[None, None, None], images: UINT8[None, None, None, 3]
    ) -> FLOAT[None, 4]:
        size = op.Cast(op.Shape(images, start=1, end=3), to=DOUBLE.dtype)
        grid = op.Max(op.Cast(op.Round(size / op.Constant(value=pixels)), to=INT64.dtype), 1)
        whole = op.Pad(op.Gather(grid, [1, 0]), [2, 0])
        cells = op.Expand(whole, [0, 1])
        for index in range(op.Squeeze(op.Shape(affinity, end=1))):
            scaled = op.Gather(affinity, index) * op.Constant(value_float=gain)
            cosines = op.Resize(scaled, None, None, grid, mode='linear')
            values = op.Cast(activated(cosines), to=DOUBLE.dtype)
            integral = op.Pad(op.CumSum(op.CumSum(values, 0), 1), [1, 1, 0, 0])
            cells = op.Concat(cells, op.Unsqueeze(search(integral, whole), [0]), axis=0)
        extent = op.Cast(op.Gather(grid, [1, 0, 1, 0]), to=FLOAT.dtype)
        box = op.Cast(cells, to=FLOAT.dtype) / extent
        return box

    return onnx.inliner.inline_local_functions(decode.to_model_proto())
