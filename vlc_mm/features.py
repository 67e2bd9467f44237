"""Computes the features of images alone and of texts alone, for any of our models.

`Predictor.embed` and MMPretrain's `FeatureExtractor` both use this. A model that has learned a
joint space gives its unit vectors there. Any other gives the means of its last hidden states.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vlc_mm.captioning.base import BaseCaptioner
from vlc_mm.captioning.vocabulary import split_caption
from vlc_mm.models import SigLIPEncoder, VLCTask
from vlc_mm.models.heads.contrastive import IMAGE


def _get_contrastive_head(model: Any) -> Any:
    return getattr(model, 'contrastive_head', None)


def has_joint_space(model: Any) -> bool:
    """Return whether the dot product of an image's vector and a text's measures their match."""
    if isinstance(model, BaseCaptioner) or _get_contrastive_head(model):
        return True
    return isinstance(model.backbone, SigLIPEncoder)


def _embed_with_captioner(model: BaseCaptioner, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    features, vectors = model.encode_images(images)
    height, width = images.shape[-2:]
    rows = round(math.sqrt(features.shape[1] * height / width))
    return vectors, list(features.unflatten(1, (rows, -1)))


def _embed_with_siglip(
    backbone: SigLIPEncoder, images: Tensor, with_patches: bool
) -> tuple[Tensor, list[Tensor]]:
    """Use the towers only, because the fusion has never been trained without a text."""
    pooled, patches = backbone.embed_images(images, with_patches)
    grids = [] if patches is None else list(F.normalize(patches, dim=-1))
    return F.normalize(pooled, dim=-1), grids


def embed_images(model: Any, batch: dict, with_patches: bool) -> tuple[Tensor, list[Tensor]]:
    """Encode a batch of images with no text.

    Args:
        model: One of our tasks, a captioner, or a classifier on a `VLCBackbone`.
        batch: A collated batch of single images, before the model's data preprocessor.
        with_patches: Whether the patches' features are needed. If not, they may be left out.

    Returns:
        A vector for each image `(B, D)`, and each image's patches `(rows, columns, C)`.
    """
    batch = model.data_preprocessor(batch, False)
    images = batch.get('images', batch.get('inputs'))
    if isinstance(model, BaseCaptioner):
        return _embed_with_captioner(model, images)
    head = _get_contrastive_head(model)
    if isinstance(model.backbone, SigLIPEncoder) and not head:
        return _embed_with_siglip(model.backbone, images, with_patches)
    mask = model.patch_mask(images, batch['data_samples']) if isinstance(model, VLCTask) else None
    encoding = model.backbone.fuse(model.backbone.image_stem(images, mask))
    maps = list(encoding.patches.unflatten(1, encoding.grid))
    if mask is not None:
        grids = zip(mask[:, :, 0].sum(dim=1).tolist(), mask[:, 0].sum(dim=1).tolist(), strict=True)
        maps = [padded[:rows, :cols] for padded, (rows, cols) in zip(maps, grids, strict=True)]
    vectors = torch.stack([patches.float().mean(dim=(0, 1)) for patches in maps])
    if head:
        vectors = head.embed(IMAGE, head.project(IMAGE, vectors[:, None], None))
    return vectors, maps


def embed_texts(model: Any, texts: Sequence[str]) -> Tensor:
    """Encode texts with no image, and return a vector for each `(B, D)`."""
    if isinstance(model, BaseCaptioner):
        return model.embed_captions([split_caption(text) for text in texts])
    tokens = model.tokenize(texts)
    text = model.run_text_stem(tokens.ids, tokens.mask)
    if _get_contrastive_head(model):
        return model.embed_text_tokens(text)
    if isinstance(model.backbone, SigLIPEncoder):
        return F.normalize(text.states[:, 0], dim=-1)
    states = model.backbone.fuse(None, text).text.float()
    mask = model.on_device(tokens.mask[:, : states.shape[1], None])
    return (states * mask).sum(dim=1) / mask.sum(dim=1)
