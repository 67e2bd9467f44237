"""The encoder's states of whole photos, and their affinities with parts of a text."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vlc_mm.errors import InputError
from vlc_mm.inference.batching import InferenceBatcher, PreprocessedQuery, require_finite
from vlc_mm.inference.model import InferenceModel, load_inference_model
from vlc_mm.models import VLCTask
from vlc_mm.models.heads.grounding import tokens_in_span
from vlc_mm.ops import cosine_affinity

CheckpointPath = str | os.PathLike
CheckpointPaths = CheckpointPath | Sequence[CheckpointPath]
Span = tuple[int, int]


def listed(checkpoints: CheckpointPaths) -> list[CheckpointPath]:
    return [checkpoints] if isinstance(checkpoints, str | os.PathLike) else list(checkpoints)


def load_text_reader(checkpoint: CheckpointPath, **options: Any) -> InferenceModel:
    inference_model = load_inference_model(checkpoint, **options).without_crop()
    if inference_model.checkpoint.vision_only or not isinstance(inference_model.model, VLCTask):
        raise InputError(
            f'{inference_model.source} holds {inference_model.checkpoint.kind} weights, which do not relate words to patches. '
            'Give a pretrained or fine-tuned VLC, or a ViLT.'
        )
    return inference_model


def normalised(inference_model: InferenceModel, bgr: Any) -> Tensor:
    """`(1, 3, H, W)` on the model's device."""
    batch = inference_model.model.data_preprocessor(
        {'inputs': inference_model.resize(bgr)[None]}, False
    )
    return batch['images'] if 'images' in batch else batch['inputs']


@torch.no_grad()
def span_maps(
    batcher: InferenceBatcher, batch: Sequence[PreprocessedQuery], spans: Sequence[Sequence[Span]]
) -> list[Tensor]:
    """For each query, cosine maps `(1 + spans, rows, columns)`: [CLS], then each span's mean.

    A span of which the model reads nothing has NaN.
    """
    model = batcher.inference_model.model
    inputs = model.data_preprocessor(batcher.inputs(batch), False)
    images, samples = inputs['images'], inputs['data_samples']
    tokens = model.tokenizer([r.query.text for r in batch], model.backbone.max_text_length)
    text = model.text_inputs(tokens.ids, tokens.mask)
    encoding = model.encode(images, *text, model.patch_mask(images, samples))
    cosines = cosine_affinity(encoding.text, encoding.patches).unflatten(2, encoding.grid).cpu()
    found = []
    for row, (item, own) in enumerate(zip(batch, spans, strict=True)):
        rows, columns = model.backbone.grid_of(item.pixels[0].shape[1:])
        maps = cosines[row, :, :rows, :columns]
        require_finite(maps[0], batcher.inference_model)
        means = [maps[tokens_in_span(tokens, row, span)].mean(dim=0) for span in own]
        found.append(torch.stack([maps[0], *means]))
    return found
