"""Writes a checkpoint as one self-describing ONNX file, after checking it against PyTorch."""

import json
import os
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from vlc_mm import __version__
from vlc_mm.errors import InputError, import_extra
from vlc_mm.files import atomic_write_output, check_output
from vlc_mm.inference.model import InferenceModel, load_inference_model
from vlc_mm.models import VLCGrounding

FORMAT_VERSION = 1  # A new key in the metadata needs no new version, since readers can ignore it.
_MIN_TORCH = '2.6'
_MAX_BYTES = 2**31 - 2**24  # Protobuf's limit, less space for the graph and the vocabulary.


@dataclass(frozen=True)
class Exported:
    """What `export_onnx` wrote.

    Attributes:
        task: 'grounding', 'matching' or 'vqa'.
        image_size: The input's (height, width), or None for any multiples of the patch size.
        differences: For each output, the greatest difference from PyTorch that the check found.
    """

    task: str
    image_size: tuple[int, ...] | None
    differences: dict[str, float]


def _require_tools() -> None:
    """Raise `InputError` unless torch is recent enough and the ONNX packages import."""
    if torch.__version__ < _MIN_TORCH:  # torch compares its version by numbers.
        raise InputError(
            f'Exporting needs torch {_MIN_TORCH} or later, and this is {torch.__version__}. '
            'Export the checkpoint in a newer environment; running the file needs no torch.'
        )
    # ONNX Runtime reports its use to Microsoft, unless this is set before it loads.
    os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')
    for module in ('onnx', 'onnxscript', 'onnxruntime'):
        import_extra(module, 'onnx')


def _describe_instances(model: VLCGrounding) -> dict[str, Any]:
    """Return what `decode_instances` needs to find the model's own boxes in `affinity`."""
    return dict(
        min_score=model.min_score,
        knows_absence=model.knows_absence,
        gain=float(model.head.gain),
        options=model.head.instance_search,
    )


def _make_metadata(inference_model: InferenceModel) -> dict[str, Any]:
    """Collect what a user of the file needs to prepare its inputs and to read its outputs."""
    model = inference_model.model
    return dict(
        format_version=FORMAT_VERSION,
        task=inference_model.spec.onnx_task,
        steps=inference_model.transforms,
        patch_size=model.backbone.patch_size,
        max_text_length=model.backbone.max_text_length,
        **model.tokenizer.settings(),
        **({'answers': model.answers} if hasattr(model, 'answers') else {}),
        **({'instances': _describe_instances(model)} if isinstance(model, VLCGrounding) else {}),
    )


def export_onnx(
    checkpoint: str | PathLike, target: str | PathLike, force: bool = False, **options: Any
) -> Exported:
    """Write a grounding, matching or VQA model, if ONNX Runtime agrees with PyTorch on it.

    Args:
        checkpoint: Whatever `load_model` takes. A pretraining or retrieval one gives matching.
        target: The `.onnx` file.
        force: Replace an existing `target`.
        **options: `image_size`, or arguments of the model, such as `answers`. A dict is merged.

    Returns:
        The task, the input size and the differences from PyTorch.

    Raises:
        InputError: If the model cannot be exported or fails the check. No file is written then.
    """
    target = Path(target).expanduser()
    if target.suffix != '.onnx' or os.path.isdir(target):
        raise InputError(f'Cannot write {target}. Name a file that ends with .onnx.')
    check_output(target, [Path(checkpoint), *(v for v in options.values() if isinstance(v, str))])
    if os.path.exists(target) and not force:
        raise InputError(f'{target} exists. Choose another name, or replace it with --force.')
    _require_tools()
    from vlc_mm.export import onnx_check, onnx_graph  # These import the optional packages.

    inference_model = load_inference_model(checkpoint, **{**options, 'device': 'cpu'})
    inference_model.require('export')
    if sum(weight.nbytes for weight in inference_model.model.parameters()) > _MAX_BYTES:
        raise InputError(f'{checkpoint} exceeds the 2 GB of an ONNX file. Use a smaller model.')
    if inference_model.spec.command == 'ground':
        inference_model = inference_model.without_crop()
    # Opened first, so that an unwritable target is reported before the slow tracing.
    with atomic_write_output(target) as file:
        metadata = json.dumps(_make_metadata(inference_model))
        proto = onnx_graph.build_graph(inference_model)
        proto.producer_name, proto.producer_version = 'vlc_mm', __version__
        proto.metadata_props.add(key='vlc_mm', value=metadata)
        content = proto.SerializeToString()
        del proto  # It holds a copy of every weight.
        differences = onnx_check.check_graph(content, inference_model)
        file.write(content)
    return Exported(str(inference_model.spec.onnx_task), inference_model.fixed_size, differences)
