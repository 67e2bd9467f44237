"""Pictures of one photo (sections 6 and 7, and appendix C). `options` are a `Predictor`'s."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.cluster.vq import kmeans, vq
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.analysis.affinity_maps import (
    CheckpointPath,
    CheckpointPaths,
    Span,
    listed,
    load_text_reader,
    normalised,
    span_maps,
)
from vlc_mm.errors import InputError, require_fraction
from vlc_mm.inference.batching import InferenceBatcher, read_one, require_finite
from vlc_mm.inference.model import InferenceModel, load_inference_model
from vlc_mm.inference.queries import ImageInput, Query, checked_photo
from vlc_mm.inference.truncation import truncate_texts
from vlc_mm.models import VLCPretraining
from vlc_mm.models.backbones.staged import StagedBackbone
from vlc_mm.ops.box_search import push_rounds
from vlc_mm.ops.exact_search import search_exact
from vlc_mm.ops.masking import split_patches
from vlc_mm.ops.patches import gather_rows, patchify, unpatchify
from vlc_mm.visualization.grounding import heat_panel
from vlc_mm.visualization.overlays import fitted, with_heat, with_labels, with_outlines
from vlc_mm.visualization.sheets import Panel, in_rows, sheet

_COLUMNS = 4
_MOST_CLUSTERS = 20


def _read(image: ImageInput) -> tuple[np.ndarray, np.ndarray]:
    """BGR for the model, and RGB for the picture."""
    bgr = read_one(checked_photo(image))
    return bgr, fitted(bgr[..., ::-1])


def _short(checkpoint: CheckpointPath) -> str:
    return '/'.join(str(checkpoint).rstrip('/').split('/')[-2:])


def _maps(
    inference_model: InferenceModel, bgr: np.ndarray, text: str, spans: Sequence[Span]
) -> Tensor:
    batcher, query = InferenceBatcher(inference_model), Query((bgr[..., ::-1],), text)
    truncate_texts(inference_model.model, [query])
    [batch] = batcher.batches([query], '')
    return span_maps(batcher, batch, [spans])[0]


def _word_spans(caption: str, words: Sequence[str]) -> list[Span]:
    spans = [] if words else [found.span() for found in re.finditer(r"\w+(?:['-]\w+)*", caption)]
    for word in words:
        pattern = rf'(?<!\w){re.escape(word.strip())}(?!\w)'
        found = [each.span() for each in re.finditer(pattern, caption, re.IGNORECASE)]
        if not (found and word.strip()):
            raise InputError(f'{word!r} is not in the caption {caption!r}. Give words of it.')
        spans += found
    return spans


def draw_words(
    checkpoints: CheckpointPaths,
    image: ImageInput,
    caption: str,
    words: str | Sequence[str] = (),
    **options: Any,
) -> Image.Image:
    """A heat map for each of `words`, or for every word and the whole caption; a row a model."""
    spans = _word_spans(caption, [words] if isinstance(words, str) else words)
    (bgr, photo), sources, models = _read(image), listed(checkpoints), []
    labels = ['the whole text', *(f'"{caption[start:end]}"' for start, end in spans)]
    for source in sources:
        maps = _maps(load_text_reader(source, **options), bgr, caption, spans)
        panels = []
        for label, values in [*zip(labels, maps, strict=True)][bool(words) :]:
            if values.isnan().any():
                panels.append(Panel(photo // 4, f'{label}: cut off'))
            else:
                panels.append(heat_panel(photo, values.numpy(), label))
        models.append([[Panel(photo, _short(source)), *row] for row in in_rows(panels, _COLUMNS)])
    return sheet([row for rows in zip(*models, strict=True) for row in rows], caption)


def draw_push(
    checkpoint: CheckpointPath, image: ImageInput, phrase: str, **options: Any
) -> Image.Image:
    """The box as Algorithm 1 shrinks it, and last the criterion's global maximum."""
    (bgr, photo), inference_model = (
        _read(image),
        load_inference_model(checkpoint, **options).without_crop(),
    )
    inference_model.require('ground')
    head, maps = inference_model.model.head, _maps(inference_model, bgr, phrase, ())
    height, width = inference_model.resize(bgr).shape[1:]
    values = head.search_grid(maps, (height, width))
    tightness, (rows, columns) = head.search['tightness'], values.shape[1:]
    path = np.concatenate([*push_rounds(values, head.search['order'], tightness)])
    rounds = np.unique(np.linspace(0, len(path) - 1, 7).round().astype(int))
    boxes = {f'round {number}': path[number] for number in rounds}
    boxes['exact search'] = search_exact(values, tightness)[0].numpy()
    heat, panels = with_heat(photo, values[0].numpy()), []
    for label, box in boxes.items():
        left, top, right, bottom = box.tolist()
        inside, area = values[0, top:bottom, left:right].sum(), (right - left) * (bottom - top)
        criterion = inside / (tightness * area + values.sum() - inside)
        picture = with_outlines(heat, [box / [columns, rows, columns, rows]], width=6)
        panels.append(Panel(picture, f'{label}, criterion {criterion:.3f}'))
    return sheet(in_rows(panels, _COLUMNS), phrase)


@torch.no_grad()
def reconstruct(
    inference_model: InferenceModel,
    bgr: np.ndarray,
    caption: str | None,
    ratio: float | None,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, float]:
    """RGB pictures of what the encoder sees and of the filled-in photo, and the MIM loss."""
    model, images, text = inference_model.model, normalised(inference_model, bgr), ()
    head, size = model.mim_head, model.backbone.patch_size
    if caption is not None:
        if inference_model.checkpoint.vision_only:
            raise InputError(f'{inference_model.source} reads no text. Leave out the caption.')
        tokens = model.tokenize(truncate_texts(model, [Query((), caption)]).get(caption, caption))
        text = model.text_inputs(tokens.ids, tokens.mask)
    tiles = patchify(images, size)
    patches = tiles.flatten(1, 2)
    noise = torch.rand(patches.shape[:2], generator=torch.Generator().manual_seed(seed))
    ratio = head.mask_ratio if ratio is None else require_fraction('The mask ratio', ratio)
    visible, hidden = split_patches(model.on_device(noise), ratio)
    encoding = model.backbone(images, *text, visible=visible)
    guess, loss = head(encoding, visible, hidden), head.score(encoding, images, visible, hidden)
    require_finite(guess, inference_model)
    if head.norm_pix:  # Such a head predicts neither a patch's mean nor its spread.
        variance, mean = torch.var_mean(gather_rows(patches, hidden), dim=-1, keepdim=True)
        guess = guess * (variance + 1e-6).sqrt() + mean

    def picture(filling: Tensor) -> np.ndarray:
        filled = unpatchify(patches.index_copy(1, hidden[0], filling).view_as(tiles), size)[0]
        pixels = filled * model.data_preprocessor.std + model.data_preprocessor.mean
        return pixels.round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()

    return picture(torch.zeros_like(guess)), picture(guess), float(loss.losses[0])


def draw_reconstruction(
    checkpoints: CheckpointPaths,
    image: ImageInput,
    caption: str | None = None,
    mask_ratio: float | None = None,
    seed: int = 0,
    **options: Any,
) -> Image.Image:
    """The photo, the patches that the encoder sees, and what the MIM decoder fills in."""
    (bgr, photo), rows = _read(image), []
    for source in listed(checkpoints):
        inference_model = load_inference_model(source, with_mim_head=True, **options).without_crop()
        if not isinstance(inference_model.model, VLCPretraining):
            raise InputError(f'{source} has no MIM decoder. Give a pretrained VLC, or an MAE.')
        *pictures, loss = reconstruct(inference_model, bgr, caption, mask_ratio, seed)
        seen, filled = (np.array(Image.fromarray(p).resize(photo.shape[1::-1])) for p in pictures)
        note = ", with each patch's true mean and spread" * inference_model.model.mim_head.norm_pix
        panels = Panel(seen, 'visible'), Panel(filled, f'filled in{note}; loss {loss:.3f}')
        rows.append([Panel(photo, _short(source)), *panels])
    return sheet(rows, caption or '')


@torch.no_grad()
def patch_clusters(inference_model: InferenceModel, bgr: np.ndarray, count: int) -> np.ndarray:
    """Labels `(rows, columns)`, by k-means on the unit states of the photo alone; 0 is largest."""
    encoder = next(
        (m for m in inference_model.model.modules() if isinstance(m, StagedBackbone)), None
    )
    if encoder is None or not hasattr(inference_model.model, 'backbone'):
        raise InputError(f'{inference_model.source} is a captioner. Give a VLC, ViLT, MAE or ViT.')
    encoding = encoder.fuse(encoder.image_stem(normalised(inference_model, bgr)))
    require_finite(encoding.patches, inference_model)
    states = F.normalize(encoding.patches[0].double().cpu(), dim=1).numpy()
    centres, _ = kmeans(states, min(count, len(states)), 20, seed=0)
    labels = vq(states, centres)[0]
    return np.argsort(np.argsort(-np.bincount(labels), kind='stable'))[labels].reshape(
        encoding.grid
    )


def draw_clusters(
    checkpoints: CheckpointPaths, image: ImageInput, clusters: int = 6, **options: Any
) -> Image.Image:
    """The patches that each model finds alike, with no text."""
    if not 2 <= clusters <= _MOST_CLUSTERS:
        raise InputError(f'clusters is {clusters}. Give 2 to {_MOST_CLUSTERS}.')
    bgr, photo = _read(image)
    panels = [Panel(photo)]
    for source in listed(checkpoints):
        labels = patch_clusters(
            load_inference_model(source, **options).without_crop(), bgr, clusters
        )
        panels.append(Panel(with_labels(photo, labels), _short(source)))
    return sheet(in_rows(panels, _COLUMNS))
