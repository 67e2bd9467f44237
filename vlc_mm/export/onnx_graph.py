"""Traces a model into an ONNX graph."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import onnx
import torch
from torch.export import Dim

from vlc_mm.errors import InputError
from vlc_mm.export.onnx_box_decoder import OPSET, box_decoder
from vlc_mm.export.onnx_wrapper import INPUTS, OnnxWrapper

# Older torch cannot trace an unbounded axis. The bound does not reach the file.
_LARGE = 2**16


@contextmanager
def _silenced() -> Iterator[None]:
    """The exporter logs, warns and prints of matters that a user cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter('ignore')
            yield
    finally:
        logging.disable(level)


def _traced(model: Any, size: tuple[int, ...] | None) -> onnx.ModelProto:
    encoder = model.backbone
    batch, patch = Dim('batch', max=_LARGE), encoder.patch_size
    image_axes: dict = {0: batch}
    text_axes = {0: batch, 1: Dim('tokens', max=encoder.max_text_length)}
    if size is None:
        image_axes |= {1: patch * Dim('rows', max=_LARGE), 2: patch * Dim('columns', max=_LARGE)}
        # Traced at the position table's own size, the graph would lack that table's resizing.
        size = tuple(patch * (side + 1) for side in encoder.grid)
    ids = torch.zeros(2, 3, dtype=torch.long)
    example = (torch.zeros(2, *size, 3, dtype=torch.uint8), ids, torch.ones_like(ids))
    wrapper = OnnxWrapper(model).eval()
    program: Any = torch.onnx.export(
        wrapper,
        example,
        input_names=INPUTS,
        output_names=list(wrapper(*example)),
        dynamic_shapes=(image_axes, text_axes, text_axes),
        opset_version=OPSET,
        dynamo=True,
        optimize=True,
        verbose=False,
    )
    return program.model_proto


def _name_axes(value: onnx.ValueInfoProto, *names: str) -> None:
    for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
        if not axis.HasField('dim_value'):
            axis.dim_param = name


def _tidy(graph: onnx.GraphProto) -> None:
    # The exporter notes stack traces, with this machine's paths, and shapes in its own symbols.
    graph.ClearField('value_info')
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField('metadata_props')
    _name_axes(graph.input[0], 'batch', 'height', 'width')
    for value in graph.input[1:]:
        _name_axes(value, 'batch', 'tokens')
    for value in graph.output:
        _name_axes(value, 'batch', 'rows', 'columns')


def graph_of(model: Any, size: tuple[int, ...] | None, source: str) -> onnx.ModelProto:
    try:
        with _silenced(), torch.no_grad():
            proto = _traced(model, size)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition('\n')[0][:200]
        raise InputError(
            f'torch {torch.__version__} cannot trace the model of {source} ({reason}). Upgrade '
            'torch and onnxscript.'
        ) from error
    if model.spec.command == 'ground':
        head = model.head
        decoder = box_decoder(head.activation, **head.search, gain=float(head.gain)).graph
        onnx.compose.add_prefix_graph(
            decoder, 'decoder/', rename_inputs=False, rename_outputs=False, inplace=True
        )
        proto.graph.node.extend(decoder.node)
        proto.graph.output.extend(decoder.output)
    _tidy(proto.graph)
    return proto
