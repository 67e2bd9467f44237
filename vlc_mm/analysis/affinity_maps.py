"""Load the models that a figure compares, and compute the affinity of words with image patches."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vlc_mm.errors import InputError
from vlc_mm.inference.model import InferenceModel, load_inference_model
from vlc_mm.inference.queries import PreprocessedQuery
from vlc_mm.models import VLCTask
from vlc_mm.models.heads.grounding import find_span_tokens
from vlc_mm.ops import cosine_affinity

Checkpoints = str | os.PathLike | Sequence[str | os.PathLike]
# The [start, end) of a word or phrase, in characters.
Span = tuple[int, int]


def load_models(
    checkpoints: Checkpoints, needs_text: bool = False, **options: Any
) -> Iterator[tuple[str, InferenceModel]]:
    """Yield a short title and the model for each checkpoint, set to read whole, uncropped images.

    Args:
        checkpoints: One checkpoint or several.
        needs_text: Raise `InputError` for a model whose encoder reads no text.
        **options: As for `load_inference_model`.
    """
    for source in [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints:
        loaded = load_inference_model(source, **options).without_crop()
        if needs_text and (loaded.checkpoint.vision_only or not isinstance(loaded.model, VLCTask)):
            raise InputError(
                f'{loaded.source} holds {loaded.checkpoint.kind} weights, which do not relate '
                'words to patches. Give a pretrained or fine-tuned VLC, or a ViLT.'
            )
        yield '/'.join(str(source).rstrip('/').split('/')[-2:]), loaded


@torch.no_grad()
def compute_span_maps(
    loaded: InferenceModel, batch: Sequence[PreprocessedQuery], spans: Sequence[Sequence[Span]]
) -> list[Tensor]:
    """Compute the cosine similarity of each image patch with parts of its query's text.

    Args:
        loaded: A model that reads text.
        batch: The queries.
        spans: For each query, the spans of its text.

    Returns:
        For each query, a CPU tensor `(1 + spans, rows, columns)`: the map of [CLS], and then the
        mean map of each span's tokens. A span that truncation removed has a map of NaN.
    """
    model = loaded.model
    tokens = model.tokenizer([item.query.text for item in batch], model.backbone.max_text_length)
    text = model.text_inputs(tokens.ids, tokens.mask)
    encoding = model.encode(loaded.run_image_stem(batch), *text)
    cosines = cosine_affinity(encoding.text, encoding.patches).unflatten(2, encoding.grid).cpu()
    span_maps = []
    for index, item in enumerate(batch):
        rows, columns = model.backbone.grid_of(item.pixels[0].shape[1:])
        maps = cosines[index, :, :rows, :columns]  # Without the batch's padding.
        loaded.require_finite(maps[0])
        means = [maps[find_span_tokens(tokens, index, span)].mean(dim=0) for span in spans[index]]
        span_maps.append(torch.stack([maps[0], *means]))
    return span_maps
