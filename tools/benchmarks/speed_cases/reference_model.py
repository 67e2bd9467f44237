"""The baselines' model: an unoptimised version of the authors' computation, on our weights.

Text is padded to 40 tokens, every patch is embedded, every row of every block is computed, and
attention is an explicit softmax.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

TEXT_LENGTH = 40


def run_transformer(stack: Any, x: Tensor, key_mask: Tensor | None = None) -> Tensor:
    """Run `stack`'s blocks on `(B, N, D)` tokens. `key_mask`, `(B, N)`, is False on padding."""
    batch, length, width = x.shape
    for block in stack.blocks:
        packed = block.qkv(block.norm1(x)).reshape(batch, length, 3, block.heads, -1)
        query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()
        scores = query @ key.mT * query.shape[-1] ** -0.5
        if key_mask is not None:
            scores = scores.masked_fill(~key_mask[:, None, None], -torch.inf)
        attended = scores.softmax(dim=-1) @ value
        x = x + block.proj(attended.transpose(1, 2).reshape(batch, length, width))
        x = x + block.fc2(F.gelu(block.fc1(block.norm2(x))))
    return stack.norm(x)


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """Cut `(B, 3, H, W)` images into `(B, N, patch_size * patch_size * 3)` flat patches."""
    batch, _, height, width = images.shape
    tiles = images.reshape(
        batch, 3, height // patch_size, patch_size, width // patch_size, patch_size
    )
    return torch.einsum('bchpwq->bhwpqc', tiles).reshape(batch, -1, patch_size * patch_size * 3)


def gather_rows(sequence: Tensor, index: Tensor) -> Tensor:
    """Select the rows `index`, `(B, K)`, of a `(B, N, D)` sequence, giving `(B, K, D)`."""
    return sequence.gather(1, index[..., None].expand(-1, -1, sequence.shape[-1]))


def pad_text(values: Tensor, value: int = 0) -> Tensor:
    """Pad `(B, T)` values with `value` to `(B, 40)`."""
    return F.pad(values, (0, TEXT_LENGTH - values.shape[1]), value=value)


def encode(
    encoder: Any, images: Tensor, ids: Tensor, mask: Tensor, visible: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Encode images and texts together.

    Args:
        encoder: Our encoder, of which only the weights and basic layers are used.
        images: `(B, 3, H, W)`, normalised.
        ids: `(B, 40)` token ids.
        mask: `(B, 40)`, False on padding.
        visible: `(B, K)`, the indices of the patches to keep. By default, all are kept.

    Returns:
        The hidden states of the text, `(B, 40, D)`, and of the kept patches, `(B, K, D)`.
    """
    text, vision = encoder.text_embed, encoder.patch_embed
    words = text.norm(F.embedding(ids, text.words) + text.positions + text.modality)
    patches = vision.projection(patchify(images, encoder.patch_size))
    patches = patches + vision.positions.flatten(0, 1)
    patches = patches if visible is None else gather_rows(patches, visible)
    patches = vision.norm(patches + vision.modality)
    key_mask = torch.cat([mask, mask.new_ones(patches.shape[:2])], dim=1)
    states = run_transformer(encoder.transformer, torch.cat([words, patches], dim=1), key_mask)
    return states[:, :TEXT_LENGTH], states[:, TEXT_LENGTH:]


def compute_pretraining_losses(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Compute the three losses, with one encoder pass for MLM and MIM and another for ITM."""
    images, head = batch['images'], model.mim_head
    target, order = patchify(images, head.patch_size), batch['noise'].argsort(dim=1)
    num_visible = int(order.shape[1] * (1 - head.mask_ratio))
    restore_order = order.argsort(dim=1)
    text, patch_states = encode(
        model.backbone, images, batch['ids'], batch['mask'], order[:, :num_visible]
    )
    logits = model.mlm_head.classifier(text)
    patch_states = head.embed(patch_states)
    mask_tokens = head.mask_token.to(patch_states).expand(
        len(patch_states), order.shape[1] - num_visible, -1
    )
    x = gather_rows(
        torch.cat([patch_states, mask_tokens], dim=1), restore_order
    ) + head.positions.flatten(0, 1)
    errors = (head.predict(run_transformer(head.transformer, x)) - target).square().mean(dim=-1)
    is_masked = restore_order >= num_visible

    visible = batch['itm_noise'].argsort(dim=1)[:, :num_visible]
    text, _ = encode(model.backbone, images, batch['itm_ids'], batch['itm_mask'], visible)
    return {
        'loss_mlm': F.cross_entropy(logits.flatten(0, 1), batch['labels'].flatten()),
        'loss_mim': (errors * is_masked).sum() / is_masked.sum(),
        'loss_itm': F.cross_entropy(model.itm_head.classifier(text[:, 0]), batch['matched']),
    }
