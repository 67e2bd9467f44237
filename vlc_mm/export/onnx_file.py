"""Writes a checkpoint as one checked, self-describing ONNX file."""

import json
import os
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from vlc_mm import __version__
from vlc_mm.errors import InputError, import_extra
from vlc_mm.files import atomic_write
from vlc_mm.inference.model import InferenceModel, load_inference_model

FORMAT_VERSION = 1
_LEAST_TORCH = '2.6'
_MOST_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the graph and the vocabulary.


@dataclass(frozen=True)
class Exported:
    """What was written.

    Attributes:
        task: 'grounding', 'matching' or 'vqa'.
        image_size: The input's (height, width), or None where the graph takes any whole patches.
        differences: For each output, the greatest difference from PyTorch that the check found.
    """

    task: str
    image_size: tuple[int, ...] | None
    differences: dict[str, float]


def _require_tools() -> None:
    if torch.__version__ < _LEAST_TORCH:  # torch compares its version by numbers.
        raise InputError(
            f'Exporting needs torch {_LEAST_TORCH} or later, and this is {torch.__version__}. '
            'Export the checkpoint in a newer environment; running the file needs no torch.'
        )
    # ONNX Runtime reports its use to Microsoft, unless this is set before it loads.
    os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')
    for module in ('onnx', 'onnxscript', 'onnxruntime'):
        import_extra(module, 'onnx')


def _load_for_export(checkpoint: str | PathLike, options: dict[str, Any]) -> InferenceModel:
    inference_model = load_inference_model(checkpoint, **{**options, 'device': 'cpu'})
    inference_model.require('export')
    if sum(weight.nbytes for weight in inference_model.model.parameters()) > _MOST_BYTES:
        raise InputError(
            f'The weights of {checkpoint} exceed the 2 GB of an ONNX file. Use a smaller model.'
        )
    is_grounding = inference_model.spec.command == 'ground'
    return inference_model.without_crop() if is_grounding else inference_model


def _metadata(inference_model: InferenceModel, task: str) -> dict[str, Any]:
    model = inference_model.model
    return dict(
        format_version=FORMAT_VERSION,
        task=task,
        steps=inference_model.transforms,
        patch_size=model.backbone.patch_size,
        max_text_length=model.backbone.max_text_length,
        **model.tokenizer.settings(),
        **({'answers': model.answers} if hasattr(model, 'answers') else {}),
    )


def _checked_content(inference_model: InferenceModel) -> tuple[bytes, Exported]:
    # These import the optional packages.
    from vlc_mm.export.onnx_check import checked_differences
    from vlc_mm.export.onnx_graph import graph_of

    task, size = str(inference_model.spec.onnx_task), inference_model.fixed_size
    metadata = json.dumps(_metadata(inference_model, task))
    proto = graph_of(inference_model.model, size, inference_model.source)
    proto.producer_name, proto.producer_version = 'vlc_mm', __version__
    proto.metadata_props.add(key='vlc_mm', value=metadata)
    content = proto.SerializeToString()
    del proto  # A copy of every weight.
    return content, Exported(task, size, checked_differences(content, inference_model))


def export_onnx(
    checkpoint: str | PathLike, target: str | PathLike, force: bool = False, **options: Any
) -> Exported:
    """Write a grounding, matching or VQA model, if ONNX Runtime agrees with PyTorch on it.

    Args:
        checkpoint: Whatever `load_model` takes. A pretraining or retrieval one gives matching.
        target: The `.onnx` file.
        force: Replace an existing `target`.
        options: `image_size`, or arguments of the model, such as `answers`. A dict is merged.
    """
    target = Path(target).expanduser()
    if target.suffix != '.onnx' or os.path.isdir(target):
        raise InputError(f'Cannot write {target}. Name a file that ends with .onnx.')
    if os.path.exists(target) and not force:
        raise InputError(f'{target} exists. Choose another name, or replace it with --force.')
    _require_tools()
    inference_model = _load_for_export(checkpoint, options)
    try:
        # Opened first, so that an unwritable place costs no tracing.
        with atomic_write(target) as file:
            content, exported = _checked_content(inference_model)
            file.write(content)
    except OSError as error:
        raise InputError(f'{target} cannot be written ({error}). Choose another place.') from error
    return exported
