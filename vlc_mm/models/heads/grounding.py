"""The grounding head (appendix C): the targets and loss for affinity maps, and their decoding.

An *affinity map* holds the cosine of one text token with each patch of the image.
"""

import math
from collections.abc import Sequence

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor, nn
from torch.nn import functional as F

from vlc_mm.errors import InputError, require_at_least, require_fraction
from vlc_mm.ops import decode_boxes, decode_instances, decode_masks, overlap_targets
from vlc_mm.ops.decoding import compute_active_values, compute_search_grid
from vlc_mm.ops.instances import DEFAULT_VALLEY, Detections, decode_instance_masks
from vlc_mm.text import Tokens

# The paper's k, which the decoder's activations apply to a map.
_PAPER_SCALE = 2.0


def find_span_tokens(tokens: Tokens, index: int, span: Sequence[int]) -> Tensor:
    """Return booleans `(T,)`: which tokens of text `index` overlap the characters [start, end)."""
    start, end = tokens.offsets[index].unbind(-1)
    return (start < span[1]) & (end > span[0]) & (tokens.word_ids[index] >= 0)


def _compute_dice_loss(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Compute the Dice loss over the last axis. Smoothing by 1 makes it 0 for two empty maps."""
    overlap = (probabilities * targets).sum(dim=-1)
    return 1 - (2 * overlap + 1) / (probabilities.sum(dim=-1) + targets.sum(dim=-1) + 1)


@MODELS.register_module()
class AffinityGroundingHead(nn.Module):
    """Computes the loss on affinity maps, and decodes the maps into boxes and masks.

    A patch's target is the fraction of the patch that lies inside the true box. The loss is the
    binary cross-entropy of `sigmoid(scale * cosine)`. The head has no parameters unless
    `learn_scale` is set. `learn_scale` and `dice_weight` speed up learning, and the paper's configs
    do not use them. See `vlc_mm.ops.decode_boxes` for details of the decoding options.

    Args:
        scale: The factor on the cosines before the sigmoid, which the paper calls k. The paper's
            value of 2 limits probabilities to the range 0.12 to 0.88. Our configs for small
            datasets start from 7.
        method: The box search: 'exact' for the global maximum, or 'push' for the paper's greedy
            algorithm.
        step: The distance between candidate box edges, in pixels of the model's input.
        order: The order in which 'push' tries the top, left, bottom and right edges.
        tightness: Values above 1 give smaller boxes.
        activation: How cosines are converted to values from 0 to 1. A grounding checkpoint stores
            its activation, which is used unless the config sets this argument. A checkpoint that
            stores no activation uses 'minmax'.
        mask_threshold: A pixel belongs to the mask if its value after the activation is above this.
        learn_scale: Learn the scale, starting from `scale`. Decoding then uses the learned value.
        dice_weight: The weight of an added Dice loss, in which small and large objects count
            equally.
        valley: Two peaks count as separate objects if the map between them drops below this
            fraction of the lower peak. See `vlc_mm.ops.decode_instances`.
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
        valley: float = DEFAULT_VALLEY,
    ) -> None:
        super().__init__()
        if not isinstance(learn_scale, bool):
            raise InputError(f'head.learn_scale is {learn_scale!r}. Give True or False.')
        if learn_scale and scale <= 0:
            raise InputError(f'head.scale is {scale}. To learn it, start from a positive number.')
        require_at_least('head.dice_weight', dice_weight, 0)
        self.scale, self.dice_weight = scale, dice_weight
        self.log_scale = nn.Parameter(torch.tensor([math.log(scale)])) if learn_scale else None
        self.activation = activation
        self.mask_threshold = require_fraction('head.mask_threshold', mask_threshold)
        self.search: dict = dict(method=method, step=step, order=order, tightness=tightness)
        self.instance_search: dict = dict(step=step, tightness=tightness, valley=valley)
        # A wrong option should stop the run now, not at the first validation.
        dummy_map = torch.zeros(1, 1, 1, device='cpu')
        decode_boxes(dummy_map, (1, 1), activation=activation, **self.search)
        decode_instances(dummy_map[:0], (1, 1), **self.instance_search)

    @property
    def gain(self) -> Tensor | float:
        """The factor that affinity maps are multiplied by before decoding.

        Decoding applies `sigmoid(2 * cosine)`, where 2 is the paper's k. With `learn_scale`, the
        gain is the learned scale divided by 2, so the learned scale replaces k. Otherwise it is 1.
        """
        return 1.0 if self.log_scale is None else self.log_scale.detach().exp() / _PAPER_SCALE

    def targets(
        self, samples: Sequence[DataSample], tokens: Tokens, grid: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        """Compute each token's target map (equation 8).

        A box for the whole sentence is the target of [CLS], and a phrase's box is the target of
        each of its tokens. If a token has several boxes, a patch's target is its largest overlap
        with any of them. An empty `gt_bboxes` says that there is no such object, so [CLS] gets a
        map of zeros.

        Args:
            samples: B samples. Each has `ori_shape`, and either `gt_bboxes` for the whole sentence
                or `phrase_bboxes` and `phrase_spans` for its phrases. Any `crowd_bboxes` are added
                to the sentence's boxes. Boxes are xyxy in the original image's pixels.
            tokens: Their tokenized texts `(B, T)`.
            grid: The (rows, columns) of patches.

        Returns:
            The targets `(B, T, P)` in 0..1, and booleans `(B, T)` that mark the tokens that have a
            target.

        Raises:
            InputError: If no sample is annotated.
        """
        boxes: list[list[float]] = []
        image_sizes, assignments = [], []
        length = tokens.ids.shape[1]
        for index, sample in enumerate(samples):
            sentence_boxes = [*sample.get('gt_bboxes', ()), *sample.get('crowd_bboxes', ())]
            annotations = [(box, [0]) for box in sentence_boxes]
            spans = sample.get('phrase_spans', ())
            for box, span in zip(sample.get('phrase_bboxes', ()), spans, strict=True):
                positions = find_span_tokens(tokens, index, span).nonzero()[:, 0].tolist()
                annotations.append((box, positions))
            for box, positions in annotations:
                assignments += [(index * length + position, len(boxes)) for position in positions]
                boxes.append([float(value) for value in box])
                image_sizes.append([sample.ori_shape[1], sample.ori_shape[0]] * 2)
        has_sentence_target = torch.tensor(['gt_bboxes' in sample for sample in samples])
        if not boxes and not has_sentence_target.any():
            raise InputError('No sample of this batch has a box. Train on annotated expressions.')
        fractions = (torch.tensor(boxes) / torch.tensor(image_sizes)).view(-1, 4)
        overlaps = overlap_targets(fractions, (1, 1), grid)
        token_index, box_index = torch.tensor(assignments, dtype=torch.long).view(-1, 2).unbind(1)
        values = overlaps.flatten(1)[box_index]
        targets = values.new_zeros(len(samples) * length, grid[0] * grid[1])
        targets.scatter_reduce_(0, token_index[:, None].expand_as(values), values, 'amax')
        annotated = torch.zeros(len(targets), dtype=torch.bool).index_fill_(0, token_index, True)
        annotated[::length] |= has_sentence_target
        return targets.unflatten(0, (-1, length)), annotated.view(-1, length)

    def loss(self, affinity: Tensor, targets: Tensor, annotated: Tensor) -> Tensor:
        """Compute the binary cross-entropy of equation 9, plus any Dice loss.

        Args:
            affinity: Cosines `(B, T, P)`.
            targets: Target maps `(B, T, P)` in 0..1.
            annotated: Booleans `(B, T)`, true on the tokens that have a target.

        Returns:
            The scalar loss, averaged over all patches and over the tokens that have a target.
        """
        scale = self.scale if self.log_scale is None else self.log_scale.exp()
        logits, targets = scale * affinity, targets.to(affinity.dtype)
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction='none').mean(dim=-1)
        if self.dice_weight:
            losses = losses + self.dice_weight * _compute_dice_loss(logits.sigmoid(), targets)
        return (losses * annotated).sum() / annotated.sum().clamp(min=1)

    def _apply_gain(self, maps: Tensor) -> Tensor:
        return maps if self.log_scale is None else maps * torch.as_tensor(self.gain).to(maps.device)

    def search_grid(self, maps: Tensor, image_size: tuple[int, int]) -> Tensor:
        """Return the maps that `boxes` searches, after interpolation and the activation.

        The result is a CPU tensor `(N, rows, columns)`, whose cells are about `step` pixels wide.
        """
        maps = self._apply_gain(maps)
        return compute_search_grid(maps, image_size, self.search['step'], self.activation)

    def boxes(self, maps: Tensor, image_size: tuple[int, int]) -> Tensor:
        """Decode cosine maps `(N, rows, columns)` to xyxy boxes `(N, 4)` in `image_size` pixels."""
        maps = self._apply_gain(maps)
        return decode_boxes(maps, image_size, activation=self.activation, **self.search)

    def masks(self, maps: Tensor, image_size: tuple[int, int]) -> Tensor:
        """Decode cosine maps `(N, rows, columns)` to boolean masks `(N, *image_size)`."""
        maps = self._apply_gain(maps)
        if maps.is_cpu:
            return decode_masks(maps, image_size, self.mask_threshold, activation=self.activation)
        # The search for a map's box has checked it, and another check would wait for the device.
        values = compute_active_values(maps, image_size, self.activation, check_finite=False)
        return values > self.mask_threshold

    def instances(self, maps: Tensor, image_size: tuple[int, int]) -> list[Detections]:
        """Find the objects in cosine maps `(N, rows, columns)`, without a score threshold."""
        return decode_instances(self._apply_gain(maps), image_size, 0.0, **self.instance_search)

    def instance_masks(self, map: Tensor, boxes: Tensor, image_size: tuple[int, int]) -> Tensor:
        """Decode one cosine map to a boolean mask for each of its `boxes`: `(K, *image_size)`."""
        return decode_instance_masks(self._apply_gain(map), boxes, image_size)
