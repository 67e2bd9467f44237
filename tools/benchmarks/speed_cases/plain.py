"""The baselines' model: what the authors' release computes, written plainly over our weights.

Text is padded to 40 tokens, every patch is embedded, every row of every block is computed, and
attention is an explicit softmax.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

TEXT_LENGTH = 40


def transformer(stack: Any, x: Tensor, real: Tensor | None = None) -> Tensor:
    batch, length, width = x.shape
    for block in stack.blocks:
        packed = block.qkv(block.norm1(x)).reshape(batch, length, 3, block.heads, -1)
        query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()
        scores = query @ key.mT * query.shape[-1] ** -0.5
        if real is not None:
            scores = scores.masked_fill(~real[:, None, None], -torch.inf)
        attended = scores.softmax(dim=-1) @ value
        x = x + block.proj(attended.transpose(1, 2).reshape(batch, length, width))
        x = x + block.fc2(F.gelu(block.fc1(block.norm2(x))))
    return stack.norm(x)


def patches_of(images: Tensor, side: int) -> Tensor:
    batch, _, height, width = images.shape
    tiles = images.reshape(batch, 3, height // side, side, width // side, side)
    return torch.einsum('bchpwq->bhwpqc', tiles).reshape(batch, -1, side * side * 3)


def rows_of(sequence: Tensor, index: Tensor) -> Tensor:
    return sequence.gather(1, index[..., None].expand(-1, -1, sequence.shape[-1]))


def padded(values: Tensor, filling: int = 0) -> Tensor:
    return F.pad(values, (0, TEXT_LENGTH - values.shape[1]), value=filling)


def encode(
    encoder: Any, images: Tensor, ids: Tensor, mask: Tensor, visible: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The states of the 40 tokens and of the visible patches."""
    text, vision = encoder.text_embed, encoder.patch_embed
    words = text.norm(F.embedding(ids, text.words) + text.positions + text.modality)
    patches = vision.projection(patches_of(images, encoder.patch_size))
    patches = patches + vision.positions.flatten(0, 1)
    patches = patches if visible is None else rows_of(patches, visible)
    patches = vision.norm(patches + vision.modality)
    real = torch.cat([mask, mask.new_ones(patches.shape[:2])], dim=1)
    states = transformer(encoder.transformer, torch.cat([words, patches], dim=1), real)
    return states[:, :TEXT_LENGTH], states[:, TEXT_LENGTH:]


def pretraining_losses(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """One pass for MLM and MIM, and one for ITM."""
    images, head = batch['images'], model.mim_head
    target, order = patches_of(images, head.patch_size), batch['noise'].argsort(dim=1)
    kept, places = int(order.shape[1] * (1 - head.mask_ratio)), order.argsort(dim=1)
    text, seen = encode(model.backbone, images, batch['ids'], batch['mask'], order[:, :kept])
    logits = model.mlm_head.classifier(text)
    seen = head.embed(seen)
    blanks = head.mask_token.to(seen).expand(len(seen), order.shape[1] - kept, -1)
    x = rows_of(torch.cat([seen, blanks], dim=1), places) + head.positions.flatten(0, 1)
    errors = (head.predict(transformer(head.transformer, x)) - target).square().mean(dim=-1)
    hidden = places >= kept

    visible = batch['itm_noise'].argsort(dim=1)[:, :kept]
    text, _ = encode(model.backbone, images, batch['itm_ids'], batch['itm_mask'], visible)
    return {
        'loss_mlm': F.cross_entropy(logits.flatten(0, 1), batch['labels'].flatten()),
        'loss_mim': (errors * hidden).sum() / hidden.sum(),
        'loss_itm': F.cross_entropy(model.itm_head.classifier(text[:, 0]), batch['matched']),
    }
