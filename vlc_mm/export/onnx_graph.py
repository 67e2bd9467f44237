"""Traces a model into an ONNX graph, and appends the box search to that of a grounding model."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from vlc_mm.errors import InputError
from vlc_mm.export.onnx_box_decoder import OPSET, build_box_decoder
from vlc_mm.inference.model import InferenceModel

INPUTS = ('images', 'input_ids', 'attention_mask')
# Older torch cannot trace an unbounded axis. The bound is not written to the file.
_MAX_AXIS = 2**16


class OnnxWrapper(nn.Module):
    """The module that is traced: pixel normalisation, both stems, then a task's `forward_onnx`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """Compute the task's outputs by name.

        Args:
            images: `(B, H, W, 3)` uint8 RGB.
            ids: `(B, T)` token ids.
            mask: `(B, T)` integers, 0 on padding.
        """
        preprocessor = self.model.data_preprocessor
        pixels = images.float().permute(0, 3, 1, 2)
        if not preprocessor.to_rgb:  # Then the model was trained on BGR.
            pixels = pixels.flip(1)
        backbone = self.model.backbone
        image = backbone.image_stem((pixels - preprocessor.mean) / preprocessor.std)
        return self.model.forward_onnx(image, backbone.text_stem(ids, mask != 0))


@contextmanager
def _silence_output() -> Iterator[None]:
    """Hide the exporter's logs, warnings and prints, since a user cannot act on them."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    sink = io.StringIO()
    try:
        with warnings.catch_warnings(), redirect_stdout(sink), redirect_stderr(sink):
            warnings.simplefilter('ignore')
            yield
    finally:
        logging.disable(level)


def _trace(model: Any, size: tuple[int, ...] | None) -> onnx.ModelProto:
    """Trace for images of one (height, width) or, if `size` is None, of any number of patches."""
    encoder = model.backbone
    batch = Dim('batch', max=_MAX_AXIS)
    image_axes: dict = {0: batch}
    text_axes = {0: batch, 1: Dim('tokens', max=encoder.max_text_length)}
    if size is None:
        image_axes[1] = encoder.patch_size * Dim('rows', max=_MAX_AXIS)
        image_axes[2] = encoder.patch_size * Dim('columns', max=_MAX_AXIS)
        # At the encoder's own size, the graph would not interpolate the position embeddings.
        size = tuple(encoder.patch_size * (side + 1) for side in encoder.grid)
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


def _name_dynamic_axes(values: list[onnx.ValueInfoProto], *names: str) -> None:
    for value in values:
        for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
            if not axis.HasField('dim_value'):
                axis.dim_param = name


def build_graph(inference_model: InferenceModel) -> onnx.ModelProto:
    """Return the model in ONNX, with the inputs `INPUTS` and the outputs of its `forward_onnx`.

    A grounding model has the output `box` as well.

    Raises:
        InputError: If torch cannot trace the model.
    """
    model = inference_model.model
    try:
        with _silence_output(), torch.no_grad():
            proto = _trace(model, inference_model.fixed_size)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition('\n')[0][:200]
        raise InputError(
            f'torch {torch.__version__} cannot trace the model of {inference_model.source} '
            f'({reason}). Upgrade torch and onnxscript.'
        ) from error
    graph = proto.graph
    if model.spec.command == 'ground':
        head = model.head
        decoder = build_box_decoder(head.activation, **head.search, gain=float(head.gain)).graph
        onnx.compose.add_prefix_graph(
            decoder, 'decoder/', rename_inputs=False, rename_outputs=False, inplace=True
        )
        graph.node.extend(decoder.node)
        graph.output.extend(decoder.output)
    # The exporter records shapes in its own symbols, and stack traces with the user's paths.
    graph.ClearField('value_info')
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField('metadata_props')
    _name_dynamic_axes(graph.input[:1], 'batch', 'height', 'width')
    _name_dynamic_axes(graph.input[1:], 'batch', 'tokens')
    _name_dynamic_axes(graph.output[:], 'batch', 'rows', 'columns')
    return proto
