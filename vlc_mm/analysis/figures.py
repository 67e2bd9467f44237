"""Draw what a model sees in one image, as in the paper's sections 6 and 7 and its appendix C.

In every `draw_` function, `image` is a path, a PIL image or an RGB array, and `options` are those
of `load_inference_model`: `device`, `image_size` and the model's arguments.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.cluster.vq import kmeans, vq
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.analysis.affinity_maps import Checkpoints, Span, compute_span_maps, load_models
from vlc_mm.errors import InputError, require_fraction
from vlc_mm.inference.model import InferenceModel
from vlc_mm.inference.queries import ImageInput, PreprocessedQuery, Query, check_image, load_photo
from vlc_mm.inference.truncation import truncate_texts
from vlc_mm.models import VLCPretraining
from vlc_mm.models.backbones.staged import StagedBackbone
from vlc_mm.ops.exact_search import search_exact
from vlc_mm.ops.masking import split_patches
from vlc_mm.ops.patches import gather_rows, patchify, unpatchify
from vlc_mm.ops.push_search import iter_push_rounds
from vlc_mm.visualization import overlays
from vlc_mm.visualization.grounding import make_heat_map_panel
from vlc_mm.visualization.sheets import Panel, render_sheet, split_into_rows

_COLUMNS = 4
_MAX_CLUSTERS = 20


def _read(image: ImageInput) -> tuple[np.ndarray, np.ndarray]:
    """Return the image as BGR for the model, and as RGB at the size for display."""
    bgr = load_photo(check_image(image)).pixels
    return bgr, overlays.resize_for_display(bgr[..., ::-1])


def _preprocess(loaded: InferenceModel, bgr: np.ndarray) -> Tensor:
    """Resize and normalize an image to `(1, 3, H, W)` on the model's device."""
    batch = loaded.model.data_preprocessor({'inputs': loaded.resize(bgr)[None]}, False)
    return batch['images'] if 'images' in batch else batch['inputs']


def _compute_maps(loaded: InferenceModel, bgr: np.ndarray, text: str, spans: list[Span]) -> Tensor:
    """Run `compute_span_maps` on one image and text."""
    item = PreprocessedQuery(0, Query((bgr,), text), (loaded.resize(bgr),), bgr.shape[:2])
    truncate_texts(loaded.model, [item.query])
    return compute_span_maps(loaded, [item], [spans])[0]


def _find_word_spans(caption: str, words: Sequence[str]) -> list[Span]:
    """Find every occurrence of `words` in the caption, or all its words if none are given."""
    spans = [] if words else [match.span() for match in re.finditer(r"\w+(?:['-]\w+)*", caption)]
    for word in words:
        pattern = rf'(?<!\w){re.escape(word.strip())}(?!\w)'
        matches = [match.span() for match in re.finditer(pattern, caption, re.IGNORECASE)]
        if not (matches and word.strip()):
            raise InputError(f'{word!r} is not in the caption {caption!r}. Give one of its words.')
        spans += matches
    return spans


def draw_words(
    checkpoints: Checkpoints,
    image: ImageInput,
    caption: str,
    words: str | Sequence[str] = (),
    **options: Any,
) -> Image.Image:
    """Draw heat maps of the patches that are similar to the words of a caption.

    Each map shows the cosine similarity between the patches and a word, averaged over the word's
    tokens. Each map has its own color scale, and its title shows the range of values.

    Args:
        checkpoints: One or more checkpoints. With several, their rows of maps are interleaved.
        image: A path, a PIL image or an RGB array.
        caption: The text that the model reads with the image.
        words: The words or phrases to draw. Default: the whole caption, then every word.
        **options: `device`, `image_size`, and arguments of the model as for `load_model`.
    """
    spans = _find_word_spans(caption, [words] if isinstance(words, str) else words)
    labels = ['the whole text', *(f'"{caption[start:end]}"' for start, end in spans)]
    first_map = 1 if words else 0
    bgr, photo = _read(image)
    grids = []
    for title, loaded in load_models(checkpoints, needs_text=True, **options):
        maps = _compute_maps(loaded, bgr, caption, spans).numpy()
        panels = []
        for label, values in zip(labels[first_map:], maps[first_map:], strict=True):
            if np.isnan(values).any():
                panels.append(Panel(photo // 4, f'{label}: cut off'))
            else:
                panels.append(make_heat_map_panel(photo, values, label))
        grids.append([[Panel(photo, title), *row] for row in split_into_rows(panels, _COLUMNS)])
    return render_sheet([row for rows in zip(*grids, strict=True) for row in rows], caption)


def draw_push(
    checkpoint: str | os.PathLike, image: ImageInput, phrase: str, **options: Any
) -> Image.Image:
    """Draw how PUSH (the paper's Algorithm 1) shrinks a box around a phrase's heat map.

    Up to seven evenly spaced iterations are shown. Each is labeled with its "criterion", the
    IoU-like box score that PUSH tries to maximize. The last panel shows the box with the highest
    possible score, found by exact search.

    Args:
        checkpoint: A grounding checkpoint.
        image: A path, a PIL image or an RGB array.
        phrase: What to find.
        **options: `device`, `image_size`, and arguments of the model as for `load_model`.
    """
    bgr, photo = _read(image)
    [(_, loaded)] = load_models(checkpoint, **options)
    loaded.require('ground')
    head = loaded.model.head
    values = head.search_grid(_compute_maps(loaded, bgr, phrase, []), loaded.resize(bgr).shape[1:])
    tightness = head.search['tightness']
    path = np.concatenate(list(iter_push_rounds(values, head.search['order'], tightness)))
    rounds = np.unique(np.linspace(0, len(path) - 1, 7).round().astype(int))
    boxes = {f'round {number}': path[number] for number in rounds}
    boxes['exact search'] = search_exact(values, tightness)[0].numpy()
    heat_map = overlays.draw_heat_map(photo, values[0].numpy())
    rows, columns = values.shape[1:]
    panels = []
    for label, box in boxes.items():
        left, top, right, bottom = box.tolist()
        inside = values[0, top:bottom, left:right].sum()
        criterion = inside / (tightness * (right - left) * (bottom - top) + values.sum() - inside)
        picture = overlays.draw_boxes(heat_map, [box / [columns, rows, columns, rows]], width=6)
        panels.append(Panel(picture, f'{label}, criterion {criterion:.3f}'))
    return render_sheet(split_into_rows(panels, _COLUMNS), phrase)


@torch.no_grad()
def reconstruct(
    loaded: InferenceModel, bgr: np.ndarray, caption: str | None, ratio: float | None, seed: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Hide a fraction `ratio` of an image's patches, and fill them in with the MIM decoder.

    Returns:
        The masked and the reconstructed image, as uint8 RGB `(H, W, 3)` at the model's input
        size, and the MIM loss.
    """
    model, head = loaded.model, loaded.model.mim_head
    text = ()
    if caption is not None:
        if loaded.checkpoint.vision_only:
            raise InputError(f'{loaded.source} reads no text. Leave out the caption.')
        tokens = model.tokenize(truncate_texts(model, [Query((), caption)]).get(caption, caption))
        text = model.text_inputs(tokens.ids, tokens.mask)
    images = _preprocess(loaded, bgr)
    patch_grid = patchify(images, model.backbone.patch_size)
    patches = patch_grid.flatten(1, 2)
    noise = torch.rand(patches.shape[:2], generator=torch.Generator().manual_seed(seed))
    ratio = head.mask_ratio if ratio is None else require_fraction('The mask ratio', ratio)
    visible, hidden = split_patches(model.on_device(noise), ratio)
    encoding = model.backbone(images, *text, visible=visible)
    predicted = head(encoding, visible, hidden)
    loaded.require_finite(predicted)
    if head.norm_pix:  # Such a head predicts neither a patch's mean nor its variance.
        variance, mean = torch.var_mean(gather_rows(patches, hidden), dim=-1, keepdim=True)
        predicted = predicted * (variance + 1e-6).sqrt() + mean

    def fill_in(hidden_patches: Tensor) -> np.ndarray:
        filled = patches.index_copy(1, hidden[0], hidden_patches).view_as(patch_grid)
        pixels = unpatchify(filled, model.backbone.patch_size)[0]
        pixels = pixels * model.data_preprocessor.std + model.data_preprocessor.mean
        return pixels.round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()

    loss = head.score(encoding, images, visible, hidden).losses[0]
    return fill_in(torch.zeros_like(predicted)), fill_in(predicted), float(loss)


def draw_reconstruction(
    checkpoints: Checkpoints,
    image: ImageInput,
    caption: str | None = None,
    mask_ratio: float | None = None,
    seed: int = 0,
    **options: Any,
) -> Image.Image:
    """Draw an image, its unmasked patches, and the image decoder's prediction of the rest.

    Args:
        checkpoints: One or more pretrained VLC or MAE checkpoints. Each gets a row.
        image: A path, a PIL image or an RGB array.
        caption: A text for the encoder to read with the visible patches.
        mask_ratio: The fraction of patches to hide. Default: as in training.
        seed: The random seed that selects the hidden patches.
        **options: `device`, `image_size`, and arguments of the model as for `load_model`.
    """
    bgr, photo = _read(image)
    height, width = photo.shape[:2]
    rows = []
    for title, loaded in load_models(checkpoints, with_mim_head=True, **options):
        if not isinstance(loaded.model, VLCPretraining):
            raise InputError(f'{loaded.source} has no MIM decoder. Give a pretrained VLC or MAE.')
        *pictures, loss = reconstruct(loaded, bgr, caption, mask_ratio, seed)
        masked, filled = (np.array(Image.fromarray(p).resize((width, height))) for p in pictures)
        note = ", with each patch's true mean and spread" if loaded.model.mim_head.norm_pix else ''
        label = f'filled in{note}; loss {loss:.3f}'
        rows.append([Panel(photo, title), Panel(masked, 'visible'), Panel(filled, label)])
    return render_sheet(rows, caption or '')


@torch.no_grad()
def cluster_patches(loaded: InferenceModel, bgr: np.ndarray, count: int) -> np.ndarray:
    """Run k-means on the L2-normalized hidden states of an image's patches, read with no text.

    Returns:
        Labels `(rows, columns)` below `count`, numbered from the largest cluster to the smallest.
    """
    encoder = next((m for m in loaded.model.modules() if isinstance(m, StagedBackbone)), None)
    if encoder is None or not hasattr(loaded.model, 'backbone'):
        raise InputError(f'{loaded.source} is a captioner. Give a VLC, ViLT, MAE or ViT.')
    encoding = encoder.fuse(encoder.image_stem(_preprocess(loaded, bgr)))
    loaded.require_finite(encoding.patches)
    states = F.normalize(encoding.patches[0].double().cpu(), dim=1).numpy()
    centres, _ = kmeans(states, min(count, len(states)), iter=20, seed=0)
    labels, _ = vq(states, centres)
    rank_by_size = np.argsort(-np.bincount(labels), kind='stable').argsort()
    return rank_by_size[labels].reshape(encoding.grid)


def draw_clusters(
    checkpoints: Checkpoints, image: ImageInput, clusters: int = 6, **options: Any
) -> Image.Image:
    """Draw an image with its patches colored by k-means cluster, as in the paper's Figure 6.

    The clusters are computed on the normalized patch embeddings, with no text. The paper does not
    say which method it uses.

    Args:
        checkpoints: One checkpoint or several. Each gets a panel.
        image: A path, a PIL image or an RGB array.
        clusters: The number of clusters, from 2 to 20.
        **options: `device`, `image_size`, and arguments of the model as for `load_model`.
    """
    if not 2 <= clusters <= _MAX_CLUSTERS:
        raise InputError(f'clusters is {clusters}. Give 2 to {_MAX_CLUSTERS}.')
    bgr, photo = _read(image)
    panels = [Panel(photo)]
    for title, loaded in load_models(checkpoints, **options):
        labels = cluster_patches(loaded, bgr, clusters)
        panels.append(Panel(overlays.draw_label_map(photo, labels), title))
    return render_sheet(split_into_rows(panels, _COLUMNS))
