"""The encoder's states of whole photos, and their affinities with parts of a text."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vlc_mm.apis.inference.batches import Feed, Ready, require_finite
from vlc_mm.apis.inference.loading import Loaded, load
from vlc_mm.errors import InputError
from vlc_mm.models import VLCTask
from vlc_mm.models.heads.grounding import tokens_in_span
from vlc_mm.ops import cosine_affinity

Checkpoint = str | os.PathLike
Checkpoints = Checkpoint | Sequence[Checkpoint]
Span = tuple[int, int]


def listed(checkpoints: Checkpoints) -> list[Checkpoint]:
    return [checkpoints] if isinstance(checkpoints, str | os.PathLike) else list(checkpoints)


def load_text_reader(checkpoint: Checkpoint, **options: Any) -> Loaded:
    loaded = load(checkpoint, **options).uncropped()
    if not (loaded.reads_text and isinstance(loaded.model, VLCTask)):
        raise InputError(
            f'{loaded.source} holds {loaded.kind} weights, which do not relate words to patches. '
            'Give a pretrained or fine-tuned VLC, or a ViLT.'
        )
    return loaded


def normalised(loaded: Loaded, bgr: Any) -> Tensor:
    """`(1, 3, H, W)` on the model's device."""
    batch = loaded.model.data_preprocessor({'inputs': loaded.sized(bgr)[None]}, False)
    return batch['images'] if 'images' in batch else batch['inputs']


@torch.no_grad()
def span_maps(feed: Feed, batch: Sequence[Ready], spans: Sequence[Sequence[Span]]) -> list[Tensor]:
    """For each query, cosine maps `(1 + spans, rows, columns)`: [CLS], then each span's mean.

    A span of which the model reads nothing has NaN.
    """
    model = feed.loaded.model
    inputs = model.data_preprocessor(feed.inputs(batch), False)
    images, samples = inputs['images'], inputs['data_samples']
    tokens = model.tokenizer([r.query.text for r in batch], model.backbone.max_text_length)
    text = model.text_inputs(tokens.ids, tokens.mask)
    encoding = model.encode(images, *text, model.patch_mask(images, samples))
    cosines = cosine_affinity(encoding.text, encoding.patches).unflatten(2, encoding.grid).cpu()
    found = []
    for row, (ready, own) in enumerate(zip(batch, spans, strict=True)):
        rows, columns = model.backbone.grid_of(ready.pixels[0].shape[1:])
        maps = cosines[row, :, :rows, :columns]
        require_finite(maps[0], feed.loaded)
        means = [maps[tokens_in_span(tokens, row, span)].mean(dim=0) for span in own]
        found.append(torch.stack([maps[0], *means]))
    return found
