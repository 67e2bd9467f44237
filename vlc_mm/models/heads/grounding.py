"""Grounding from affinities (appendix C)."""

import math
from collections.abc import Sequence

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.errors import InputError, require_fraction
from vlc_mm.ops import decode_boxes, decode_masks, overlap_targets
from vlc_mm.ops.decoding import search_grid
from vlc_mm.text import Tokens

# The paper's k, which the decoder's activations apply to a map.
_PAPER_SCALE = 2.0


def tokens_in_span(tokens: Tokens, index: int, span: Sequence[int]) -> Tensor:
    """Booleans `(T,)`: the tokens of text `index` that overlap the characters `span`."""
    start, end = tokens.offsets[index].unbind(-1)
    return (start < span[1]) & (end > span[0]) & (tokens.word_ids[index] >= 0)


def _dice_loss(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Over the last axis. One patch is added above and below, so that it is 0 for empty maps."""
    overlap = (probabilities * targets).sum(dim=-1)
    return 1 - (2 * overlap + 1) / (probabilities.sum(dim=-1) + targets.sum(dim=-1) + 1)


@MODELS.register_module()
class AffinityGroundingHead(nn.Module):
    """The loss on affinity maps, and their decoding. As in the paper, it has no parameters.

    Args:
        scale: The paper's k, which multiplies cosines before the sigmoid.
        method, step, order, tightness, activation: As in `vlc_mm.ops.decode_boxes`; `step` counts
            pixels of the model's input.
        mask_threshold: The active value above which a pixel belongs to the mask.
        learn_scale: Start from `scale` and learn it. The decoder then uses it too.
        dice_weight: Add this much of the Dice loss, which weighs small and large objects alike.
    """

    def __init__(
        self,
        scale: float = 2.0,
        method: str = 'exact',
        step: float = 4,
        order: str = 'TLBR',
        tightness: float = 1.0,
        activation: str = 'trimmed',
        mask_threshold: float = 0.5,
        learn_scale: bool = False,
        dice_weight: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(learn_scale, bool) or (learn_scale and scale <= 0) or dice_weight < 0:
            raise InputError(
                f'The head has learn_scale={learn_scale!r}, scale={scale} and dice_weight='
                f'{dice_weight}. Give True or False, a positive number, and 0 or more.'
            )
        self.scale, self.dice_weight = scale, dice_weight
        self.log_scale = nn.Parameter(torch.tensor([math.log(scale)])) if learn_scale else None
        self.activation = activation
        self.mask_threshold = require_fraction('head.mask_threshold', mask_threshold)
        self.search: dict = dict(method=method, step=step, order=order, tightness=tightness)
        # A wrong option should stop the run now, not at the first validation.
        decode_boxes(
            torch.zeros(1, 1, 1, device='cpu'), (1, 1), activation=activation, **self.search
        )

    @property
    def gain(self) -> Tensor | float:
        """What maps are multiplied by before decoding, so that a learned scale replaces k."""
        return 1.0 if self.log_scale is None else self.log_scale.detach().exp() / _PAPER_SCALE

    def targets(
        self, samples: Sequence[DataSample], tokens: Tokens, grid: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        """Equation 8 as `(B, T, P)`, and booleans `(B, T)` that mark the annotated rows.

        A sentence's box goes to [CLS], and a phrase's to each of its tokens. A row with several
        boxes takes each patch's greatest overlap.
        """
        boxes: list[list[float]] = []
        sizes, cells = [], []
        length = tokens.ids.shape[1]
        for index, sample in enumerate(samples):
            annotations = [(box, [0]) for box in sample.get('gt_bboxes', ())]
            spans = sample.get('phrase_spans', ())
            for box, span in zip(sample.get('phrase_bboxes', ()), spans, strict=True):
                rows = tokens_in_span(tokens, index, span).nonzero()[:, 0].tolist()
                annotations.append((box, rows))
            for box, rows in annotations:
                cells += [(index * length + row, len(boxes)) for row in rows]
                boxes.append([float(value) for value in box])
                sizes.append([sample.ori_shape[1], sample.ori_shape[0]] * 2)
        if not boxes:
            raise InputError('No sample of this batch has a box. Train on annotated expressions.')
        overlaps = overlap_targets(torch.tensor(boxes) / torch.tensor(sizes), (1, 1), grid)
        row, box = torch.tensor(cells, dtype=torch.long).view(-1, 2).unbind(1)
        values = overlaps.flatten(1)[box]
        targets = values.new_zeros(len(samples) * length, grid[0] * grid[1])
        targets.scatter_reduce_(0, row[:, None].expand_as(values), values, 'amax')
        annotated = torch.zeros(len(targets), dtype=torch.bool).index_fill_(0, row, True)
        return targets.unflatten(0, (-1, length)), annotated.view(-1, length)

    def loss(self, affinity: Tensor, targets: Tensor, annotated: Tensor) -> Tensor:
        """Equation 9 as a mean over the patches of the annotated rows. Shapes as in `targets`."""
        scale = self.scale if self.log_scale is None else self.log_scale.exp()
        logits, targets = scale * affinity, targets.to(affinity.dtype)
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction='none').mean(dim=-1)
        if self.dice_weight:
            losses = losses + self.dice_weight * _dice_loss(logits.sigmoid(), targets)
        return (losses * annotated).sum() / annotated.sum().clamp(min=1)

    def _scaled(self, maps: Tensor) -> Tensor:
        return maps if self.log_scale is None else maps * torch.as_tensor(self.gain).to(maps.device)

    def search_grid(self, maps: Tensor, image_size: tuple[int, int]) -> Tensor:
        """The active values `(N, rows, columns)` among which `boxes` searches, on the host."""
        return search_grid(self._scaled(maps), image_size, self.search['step'], self.activation)

    def boxes(self, maps: Tensor, image_size: tuple[int, int]) -> Tensor:
        """Boxes `(N, 4)` from cosine maps `(N, rows, columns)`, as xyxy in pixels."""
        maps = self._scaled(maps)
        return decode_boxes(maps, image_size, activation=self.activation, **self.search)

    def masks(self, maps: Tensor, image_size: tuple[int, int]) -> Tensor:
        """Boolean masks `(N, height, width)` from cosine maps `(N, rows, columns)`."""
        maps = self._scaled(maps)
        return decode_masks(maps, image_size, self.mask_threshold, activation=self.activation)
