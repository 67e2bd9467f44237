"""The format of the ONNX files that `vlc-mm export` writes.

A file uses opset 18. The batch size and the number of tokens are dynamic.

**Inputs**

| Name | Type and shape | Content |
|---|---|---|
| `images` | uint8 (batch, height, width, 3) | Resized RGB images. The graph normalizes them. |
| `input_ids` | int64 (batch, tokens) | The token ids, including special tokens and any padding |
| `attention_mask` | int64 (batch, tokens) | 0 for padding, and 1 for other tokens |

**Outputs**

| Task | Name and shape | Content |
|---|---|---|
| `grounding` | `affinity` (batch, rows, columns) | Cosine similarity of the text and each patch |
| `grounding` | `score` (batch) | The highest value in `affinity` |
| `grounding` | `box` (batch, 4) | x1, y1, x2, y2 as fractions of the image's width and height |
| `matching` | `score` (batch) | The image-text matching score |
| `vqa` | `logits` (batch, answers) | One logit for each entry of the metadata's `answers` |
| `vqa` | `answer` (batch) | The index of the best answer |
| `vqa` | `score` (batch) | The sigmoid of the best answer's logit |

Pretraining and retrieval checkpoints are exported as `matching`. If the model sets
`add_similarity`, the score also includes the logit of the contrastive head. To compute `box`, a
runtime must support float64 and the `Loop` operator.

**Metadata**

The metadata key `vlc_mm` contains a JSON object. Ignore any key that you do not know, because new
keys can be added without a new version.

| Key | Content |
|---|---|
| `format_version` | 1 |
| `task` | `grounding`, `matching`, `vqa`, or the `onnx_task` of your own task |
| `vocabulary`, `lowercase` | The WordPiece tokens in order of id, and whether to lowercase text |
| `tokenizer_json` | For SigLIP, a `tokenizer.json` that replaces `vocabulary` and `lowercase` |
| `max_text_length` | The maximum number of tokens, including special tokens |
| `patch_size` | The side of a patch in pixels |
| `steps` | The transforms that resize an image, in order |
| `answers` | For `vqa`, the list of answers |
| `instances` | For `grounding`, the settings for `vlc_mm.ops.decode_instances` |

For SigLIP, build the tokenizer with `Tokenizer.from_str(json.dumps(meta['tokenizer_json']))` from
the `tokenizers` package. This tokenizer also pads the texts.

`instances` has these keys:

- `min_score` is the model's threshold, or null if it has none.
- `knows_absence` is true if the model was trained on phrases that match no object.
- `gain` scales `affinity`. The probability that a patch belongs to an object is
  `sigmoid(2 * gain * affinity)`.
- `options` contains the other arguments of `decode_instances`.

**Resizing**

Each entry of `steps` has a `type`. The included configs use the following types, and always resize
with Pillow's bicubic filter:

- `StretchImage` resizes the whole image to `size`, which is one number or [height, width].
- `ResizeEdge` resizes the shorter side to `scale`, and rounds the longer side down.
- `CenterCrop` crops the center to `crop_size`, which is one number or [width, height].
- `ResizeToPatches` resizes as ViLT does. It scales the shorter side to `short_side` (default 384),
  or less if the longer side would exceed `short_side * 1333 / 800`. It rounds each side to the
  nearest pixel, and then down to a multiple of the step's `patch_size` (default 32).

With `ResizeToPatches`, the height and width of `images` are dynamic, in multiples of the patch
size. All images in one batch must have the same size. With the other steps, the size is fixed.
"""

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
    """The result of `export_onnx`.

    Attributes:
        task: 'grounding', 'matching', 'vqa', or the `onnx_task` of your own task.
        image_size: The input's (height, width), or None if any multiple of the patch size works.
        differences: For each output, the largest difference from PyTorch that the check found.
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
    """Export a grounding, matching or visual question answering model to an ONNX file.

    LoRA adapters are merged first. Before the file is written, ONNX Runtime is compared with
    PyTorch on batches of 1 to 3 samples with short, long and padded texts. An output may differ by
    0.0002 times its largest magnitude, or by 0.0002 if that magnitude is below 1. The predicted box
    or answer may differ from PyTorch's only if the two have the same score, up to rounding.

    Args:
        checkpoint: Any source that `load_model` accepts. A pretraining or retrieval checkpoint is
            exported as a matching model.
        target: The `.onnx` file to write.
        force: Whether to replace an existing `target`. An input file is never replaced.
        **options: `image_size`, or arguments of the model, such as `answers`. A dict argument is
            merged into the corresponding dict in the checkpoint's config. If a grounding model
            sets `zoom`, pass `zoom=None`, because the second pass on a crop cannot be exported.

    Returns:
        The task, the input size and the differences from PyTorch.

    Raises:
        InputError: If the model cannot be exported or fails the check. No file is written.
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
