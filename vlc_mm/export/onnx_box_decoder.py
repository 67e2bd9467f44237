"""`vlc_mm.ops.decode_boxes` in ONNX, with the same arithmetic and the same choice among ties.

`onnx_graph` appends this to the graph of a grounding model. A tracer cannot record the search's
loops, so ONNX Script compiles each `@script` function from its source. Such a function may use
only ONNX operators and a small subset of Python, and works on one map at a time. The activations
have the names of their originals in `vlc_mm.ops.decoding`, which explains them.

An `integral` is the integral image `(rows + 1, columns + 1)` of a map's active values. A `box` is
`(4,)` xyxy in cells, and `best` is its score.
"""

# ONNX Script's tensor types do not declare the operators and shapes that its compiler accepts.
# mypy: disable-error-code="operator, index, type-arg, valid-type"

from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnxscript import BOOL, DOUBLE, FLOAT, INT64, UINT8, opset18, script

from vlc_mm.ops.box_criterion import MIN_GAIN
from vlc_mm.ops.decoding import MAX_TRIMMED_FLOOR, PEAKS_FLOOR, SIGMOID_FLOOR
from vlc_mm.ops.exact_search import TIE_RATIO
from vlc_mm.ops.push_search import EDGE_PUSHES

op: Any = opset18
OPSET = opset18.version
BoxAndScore = tuple[INT64, DOUBLE]
_INFINITY = onnx.numpy_helper.from_array(np.array(np.inf))


@script(default_opset=op)
def _apply_sigmoid(cosines: FLOAT) -> FLOAT:
    return op.Sigmoid(2.0 * cosines)


@script(default_opset=op)
def _rescale_sigmoid(cosines: FLOAT) -> FLOAT:
    floor = op.Constant(value_float=SIGMOID_FLOOR)
    span = op.Constant(value_float=1 - 2 * SIGMOID_FLOOR)
    return op.Clip((_apply_sigmoid(cosines) - floor) / span, 0.0, 1.0)


@script(default_opset=op)
def _stretch_min_max(cosines: FLOAT) -> FLOAT:
    values = _apply_sigmoid(cosines)
    values = values - op.ReduceMin(values)
    span = op.ReduceMax(values)
    return op.Where(span > 1e-6, values / span, 0.0)


@script(default_opset=op)
def _apply_relu(cosines: FLOAT) -> FLOAT:
    return op.Relu(cosines)


@script(default_opset=op)
def _subtract_floor(values: FLOAT, floor: FLOAT) -> FLOAT:
    return op.Relu((values - floor) / (1.0 - floor))


@script(default_opset=op)
def _trim_background(cosines: FLOAT) -> FLOAT:
    values = _stretch_min_max(cosines)
    cells = op.Reshape(values, [-1])
    lowest, _ = op.TopK(cells, op.Shape(cells) / 4 + 1, largest=0)
    floor = op.Min(2.0 * op.ReduceMax(lowest), op.Constant(value_float=MAX_TRIMMED_FLOOR))
    return _subtract_floor(values, floor)


@script(default_opset=op)
def _keep_peaks(cosines: FLOAT) -> FLOAT:
    return _subtract_floor(_stretch_min_max(cosines), op.Constant(value_float=PEAKS_FLOOR))


_ACTIVATIONS = {
    'trimmed': _trim_background,
    'peaks': _keep_peaks,
    'minmax': _stretch_min_max,
    'rescaled': _rescale_sigmoid,
    'sigmoid': _apply_sigmoid,
    'relu': _apply_relu,
}


@script(default_opset=op)
def _score_box(integral: DOUBLE, box: INT64, tightness: DOUBLE) -> DOUBLE:
    """Compute the criterion of `vlc_mm.ops.box_criterion`, or -1 for an empty box."""
    left, top, right, bottom = op.Split(box, num_outputs=4)
    upper, lower = op.Gather(integral, top), op.Gather(integral, bottom)
    strip = lower - upper
    inside = op.Gather(strip, right, axis=1) - op.Gather(strip, left, axis=1)
    area = op.Cast((right - left) * (bottom - top), to=DOUBLE.dtype)
    total = op.GatherND(integral, op.Shape(integral) - 1)
    return op.Squeeze(op.Where(area > 0.0, inside / (tightness * area + total), -1.0))


@script(default_opset=op)
def _find_max_sum_box(integral: DOUBLE, cost: DOUBLE, cap: DOUBLE) -> INT64:
    """Find the box that maximises (sum inside - `cost` * area), or the first to reach `cap`."""
    rows, columns = op.Split(op.Shape(integral), num_outputs=2)
    ys, xs = op.Range(0, op.Squeeze(rows), 1), op.Range(0, op.Squeeze(columns), 1)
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
    band = op.ArgMax(op.Min(gains, cap), axis=1, keepdims=0)
    top, bottom = op.Gather(tops[0], band), op.Gather(bottoms[0], band)
    prefix = op.Gather(net, bottom) - op.Gather(net, top)
    earlier = op.Where(xs < op.Unsqueeze(xs, [1]), prefix, infinity)
    by_right = op.Min(prefix - op.ReduceMin(earlier, [1], keepdims=0), cap)
    right = op.ArgMax(by_right, axis=1, keepdims=0)
    by_left = op.Min(op.Gather(prefix, right, axis=1) - op.Gather(earlier, right), cap)
    left = op.ArgMax(by_left, axis=1, keepdims=0, select_last_index=1)
    return op.Concat(left, top, right, bottom, axis=0)


def _make_constant(values: Any, dtype: type = np.float64) -> onnx.TensorProto:
    """Make a constant of a given dtype. ONNX Script would round a float literal to float32."""
    return onnx.numpy_helper.from_array(np.array(values, dtype))


def _build_search(method: str, order: str, tightness: float) -> Any:
    """Compile a function from an integral image and the box of the whole map to the best box."""
    weight, min_gain, tie_ratio = map(_make_constant, (tightness, MIN_GAIN, TIE_RATIO))
    moves = _make_constant([EDGE_PUSHES[edge] for edge in order], np.int64)

    @script(default_opset=op)
    def keep_better(integral: DOUBLE, box: INT64, best: DOUBLE, candidate: INT64) -> BoxAndScore:
        score = _score_box(integral, candidate, op.Constant(value=weight))
        better = score > best * op.Constant(value=min_gain)
        return op.Where(better, candidate, box), op.Where(better, score, best)

    @script(default_opset=op)
    def exact_step(integral: DOUBLE, box: INT64, best: DOUBLE) -> BoxAndScore:
        """Make one step of Dinkelbach's iteration, as `vlc_mm.ops.exact_search` does."""
        cost = best * op.Constant(value=weight)
        candidate = _find_max_sum_box(integral, cost, op.Constant(value=_INFINITY))
        box, best = keep_better(integral, box, best, candidate)
        return box, best

    @script(default_opset=op)
    def push_round(integral: DOUBLE, box: INT64, best: DOUBLE) -> BoxAndScore:
        """Push each edge inwards by one cell, wherever that raises the score."""
        for edge in range(4):
            candidate = box + op.Gather(op.Constant(value=moves), edge)
            box, best = keep_better(integral, box, best, candidate)
        return box, best

    @script(default_opset=op)
    def break_ties(integral: DOUBLE, box: INT64, best: DOUBLE) -> INT64:
        """Return the first of the boxes that tie with the best."""
        min_score = best * op.Constant(value=tie_ratio)
        total = op.GatherND(integral, op.Shape(integral) - 1)
        cost = min_score * op.Constant(value=weight)
        first = _find_max_sum_box(integral, cost, min_score * total)
        return op.Where(best > 0.0, first, box)

    @script(default_opset=op)
    def keep_box(integral: DOUBLE, box: INT64, best: DOUBLE) -> INT64:
        return op.Identity(box)

    improve, finish = {'exact': (exact_step, break_ties), 'push': (push_round, keep_box)}[method]

    @script(default_opset=op)
    def search(integral: DOUBLE, box: INT64) -> INT64:
        best = _score_box(integral, box, op.Constant(value=weight))
        improving = op.Cast(1, to=BOOL.dtype)
        while improving:
            box, score = improve(integral, box, best)
            improving = score > best
            best = op.Identity(score)
        return finish(integral, box, best)

    return search


def build_box_decoder(
    activation: str, method: str, step: float, order: str, tightness: float, gain: float = 1.0
) -> onnx.ModelProto:
    """Compile the decoder for one grounding head's settings.

    `gain` multiplies the cosines first. The other arguments are those of `decode_boxes`.

    Returns:
        A model whose inputs are the cosines `affinity` `(B, rows, columns)` and the `images`
        `(B, H, W, 3)`, of which only the size is used. Its output `box` is `(B, 4)` xyxy, in
        fractions of the image.
    """
    activate, search = _ACTIVATIONS[activation], _build_search(method, order, tightness)
    cell_size = _make_constant(step)

    @script(default_opset=op)
    def decode(
        affinity: FLOAT[None, None, None], images: UINT8[None, None, None, 3]
    ) -> FLOAT[None, 4]:
        size = op.Cast(op.Shape(images, start=1, end=3), to=DOUBLE.dtype)
        grid = op.Max(op.Cast(op.Round(size / op.Constant(value=cell_size)), to=INT64.dtype), 1)
        full_box = op.Pad(op.Gather(grid, [1, 0]), [2, 0])
        cells = op.Expand(full_box, [0, 1])  # An empty (0, 4), to which each box is appended.
        for index in range(op.Squeeze(op.Shape(affinity, end=1))):
            scaled = op.Gather(affinity, index) * op.Constant(value_float=gain)
            cosines = op.Resize(scaled, None, None, grid, mode='linear')
            values = op.Cast(activate(cosines), to=DOUBLE.dtype)
            integral = op.Pad(op.CumSum(op.CumSum(values, 0), 1), [1, 1, 0, 0])
            cells = op.Concat(cells, op.Unsqueeze(search(integral, full_box), [0]), axis=0)
        extent = op.Cast(op.Gather(grid, [1, 0, 1, 0]), to=FLOAT.dtype)
        box = op.Cast(cells, to=FLOAT.dtype) / extent
        return box

    return onnx.inliner.inline_local_functions(decode.to_model_proto())
