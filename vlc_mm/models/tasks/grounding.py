"""Visual grounding from the affinities between tokens and patches (section 5.2.3 of the paper).

An affinity map holds the cosine between one token's hidden state and each patch's. Training teaches
the map to cover the token's box, and prediction decodes a box and a mask from the map of [CLS].
Beyond the paper, a text may refer to several objects or to none: a map has any number of peaks.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.checkpoints.metadata import CheckpointMetadata
from vlc_mm.errors import InputError, require_fraction
from vlc_mm.models.backbones.staged import Images, ImageTokens, TextTokens
from vlc_mm.models.heads.grounding import AffinityGroundingHead, find_span_tokens
from vlc_mm.models.tasks.base import VLCTask
from vlc_mm.models.tasks.spec import TaskSpec
from vlc_mm.ops import cosine_affinity
from vlc_mm.ops.instances import DEFAULT_MIN_SCORE
from vlc_mm.ops.masking import find_true_columns
from vlc_mm.ops.patches import gather_rows
from vlc_mm.ops.transfer import to_host
from vlc_mm.ops.zoom import LazyMask, compute_zoom_windows, crop_windows
from vlc_mm.text import Tokens


def _grounding_outputs(sample: DataSample) -> dict[str, Any]:
    outputs = dict(
        score=float(sample.pred_score),
        affinity=sample.pred_affinity.float().cpu().numpy(),
        box=tuple(sample.pred_bboxes[0].tolist()),
        recipe=sample.mask_recipe,
    )
    if 'pred_instance_bboxes' in sample:  # Inference keeps those that reach the threshold.
        outputs['boxes'] = [tuple(box) for box in sample.pred_instance_bboxes.tolist()]
        outputs['scores'] = sample.pred_instance_scores.tolist()
        outputs['min_score'] = sample.min_score
    return outputs


def _rescale_boxes(boxes: Tensor, size: Sequence[int], new_size: Sequence[int]) -> Tensor:
    """Move xyxy boxes from an image of (height, width) `size` to one of `new_size`."""
    return boxes / boxes.new_tensor([*size[::-1]] * 2) * boxes.new_tensor([*new_size[::-1]] * 2)


def _needs_instances(sample: DataSample) -> bool:
    """Return whether the caller or the sample's labels ask for more than the one best box."""
    has_one_box = len(sample.get('gt_bboxes', [None])) == 1
    return bool(sample.get('wants_instances') or 'category' in sample or not has_one_box)


@MODELS.register_module()
class VLCGrounding(VLCTask):
    """Finds the objects that a text refers to, as boxes and masks.

    The model computes an affinity map, which is the cosine similarity between the text and each
    image patch. The head decodes the map into boxes. Images are resized to the input size without
    cropping.

    A model that was trained on texts with several boxes or none also returns a list of objects. Its
    checkpoint stores the score threshold, and whether training included texts with no box. Both
    values describe the latest training run, so they are removed if you fine-tune on texts that each
    have exactly one box.

    Args:
        backbone: The config of the backbone. See `VLCTask`.
        head: The config of an `AffinityGroundingHead`.
        zoom: If set, predict a second time on a crop that is this many times the size of the first
            box. This can sharpen outlines. However, the crop hides the rest of the image, and shows
            objects at a size that the model may not have seen in training. Zooming affects only the
            single best box and its mask.
        min_score: The score threshold for objects, from 0 to 1. It overrides the checkpoint's
            threshold, which was chosen during validation.
        **kwargs: The other arguments of `VLCTask`.
    """

    spec = TaskSpec('ground', outputs=_grounding_outputs, onnx_task='grounding')
    has_head_weights = False

    def __init__(
        self,
        backbone: dict,
        head: dict | None = None,
        zoom: float | None = None,
        min_score: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, **kwargs)
        if zoom is not None and (isinstance(zoom, bool) or zoom < 1):
            raise InputError(f'zoom is {zoom}. Give a factor of 1 or more, such as 2, or None.')
        self.head = MODELS.build({'type': AffinityGroundingHead, **(head or {})})
        self.zoom = zoom
        self._has_activation_config = 'activation' in (head or {})
        if min_score is not None:
            require_fraction('model.min_score', min_score, closed=True)
        self._configured_min_score = min_score

    @property
    def min_score(self) -> float | None:
        """The score threshold for objects, or None if the model was trained on single boxes."""
        if self._configured_min_score is not None:
            return self._configured_min_score
        return self._shared.entries.get('instances', {}).get('min_score')

    @property
    def knows_absence(self) -> bool:
        """Whether training included texts with no box. If not, absent objects get high scores."""
        return self._shared.entries.get('instances', {}).get('knows_absence', False)

    def calibrate(self, min_score: float | None, knows_absence: bool = False) -> None:
        """Set the `min_score` and `knows_absence` to store in checkpoints.

        If `min_score` is None, neither value is stored.
        """
        self._shared.entries.pop('instances', None)
        if min_score is not None:
            require_fraction('min_score', min_score, closed=True)
            entry = dict(min_score=min_score, knows_absence=knows_absence)
            self._shared.entries['instances'] = entry

    def affinity(self, images: Images, tokens: Tokens, rows: Tensor) -> Tensor:
        """Compute the affinity maps of the selected tokens in each text.

        Args:
            images: Normalized RGB `(B, 3, H, W)`, or the image stem's output.
            tokens: Each image's text.
            rows: The positions `(B, R)` of the tokens whose maps are wanted.

        Returns:
            Cosines `(B, R, grid rows, grid columns)`.
        """
        image, text = self.run_image_stem(images), self.run_text_stem(tokens.ids, tokens.mask)
        encoding = self.backbone.fuse(image, text, self.on_device(rows))
        return cosine_affinity(encoding.text, encoding.patches).unflatten(2, encoding.grid)

    def loss(self, images: Images, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        """Compute `loss_affinity` (equation 9) over the maps of the tokens that have a target."""
        tokens = self.tokenize([sample.text for sample in data_samples])
        targets, annotated = self.head.targets(data_samples, tokens, self.grid_of(images))
        rows = find_true_columns(annotated)
        maps = self.affinity(images, tokens, rows).flatten(2)
        targets = self.on_device(gather_rows(targets, rows))
        loss = self.head.loss(maps, targets, self.on_device(annotated.gather(1, rows)))
        if self.targets_per_batch:
            loss = loss * (int(annotated.sum()) / self.targets_per_batch)
        return {'loss_affinity': loss}

    def count_targets(self, samples: Sequence[DataSample]) -> int:
        """Count the tokens that have a target."""
        tokens = self.tokenizer([sample.text for sample in samples], self.backbone.max_text_length)
        return int(self.head.targets(samples, tokens, (1, 1))[1].sum())

    def predict(self, images: Any, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Ground each text. Boxes are xyxy, and boxes and masks are in the pixels of `ori_shape`.

        Sets these fields on each sample, all on the CPU:

        - `pred_bboxes` `(1, 4)` is the best box. `pred_score` `(1,)` is the highest cosine in the
          affinity map that this box was decoded from.
        - `pred_masks` `(1, H, W)`. If the sample sets `defers_mask`, it gets a `LazyMask` as
          `mask_recipe` instead.
        - `pred_affinity` `(rows, columns)`, the map of [CLS] over the whole image, without `zoom`.
        - `pred_phrase_bboxes` `(K, 4)`, if the sample has K `phrase_spans`. Each box is decoded
          from the mean affinity map of the phrase's tokens. `pred_phrase_instances` lists each
          phrase's objects, as rows of (x1, y1, x2, y2, score).

        The fields below list every object in `pred_affinity`, best first. They are set if the model
        has a `min_score`, if the sample sets `wants_instances` or `category`, or if the sample is
        labeled with no box or several boxes.

        - `pred_instance_bboxes` `(N, 4)` and `pred_instance_scores` `(N,)`. N is at least 1.
        - `min_score`, the threshold. An object counts as found if its score is at least this.
        """
        tokens = self.tokenize(self.texts_of(data_samples))
        has_phrases = any(len(sample.get('phrase_spans', ())) for sample in data_samples)
        rows = torch.arange(tokens.ids.shape[1] if has_phrases else 1).expand(len(images), -1)
        # The searches run on the CPU. Each copy waits for the device, so there is one for all maps.
        token_maps = self.affinity(images, tokens, rows).cpu()
        size = tuple(side * self.backbone.patch_size for side in self.grid_of(images))

        # Boxes and windows are fractions of the image here. Each of `maps` spans its window.
        maps = token_maps[:, 0]
        boxes = self._decode_boxes(maps, size)
        windows = boxes.new_tensor([0, 0, 1, 1]).expand_as(boxes)
        if self.zoom is not None:
            windows = compute_zoom_windows(boxes, self.zoom)
            crops = crop_windows(images, self.on_device(windows))
            maps = self.affinity(crops, tokens, rows[:, :1])[:, 0].cpu()
            starts, ends = windows[:, :2].repeat(1, 2), windows[:, 2:].repeat(1, 2)
            boxes = starts + self._decode_boxes(maps, size) * (ends - starts)

        recipes = []
        for index, sample in enumerate(data_samples):
            height, width = sample.get('ori_shape', size)[:2]
            to_pixels = boxes.new_tensor([width, height] * 2)
            sample.pred_bboxes = boxes[index, None] * to_pixels
            sample.pred_score = maps[index].max()[None]
            sample.pred_affinity = token_maps[index, 0].clone()
            window = (windows[index] * to_pixels).tolist()
            recipes.append(LazyMask(maps[index].clone(), window, (height, width), self.head.masks))
        self._add_masks(data_samples, recipes)
        self._add_phrases(data_samples, tokens, token_maps, size)
        self._add_instances(data_samples, size)
        return list(data_samples)

    def _add_masks(self, samples: Sequence[DataSample], recipes: Sequence[LazyMask]) -> None:
        """Give each sample its mask or its recipe. Masks are large, so the device decodes them."""
        waiting, masks = [], []
        for sample, recipe in zip(samples, recipes, strict=True):
            if sample.get('defers_mask'):
                sample.mask_recipe = recipe
            else:
                waiting.append(sample)
                masks.append(recipe._replace(affinity=self.on_device(recipe.affinity)).mask())
        for sample, mask in zip(waiting, to_host(masks), strict=True):
            sample.pred_masks = mask

    def _add_phrases(
        self, samples: Sequence[DataSample], tokens: Tokens, maps: Tensor, size: tuple[int, ...]
    ) -> None:
        """Decode all the batch's `phrase_spans` from its tokens' maps `(B, T, rows, columns)`."""
        owners, means = [], []
        for index, sample in enumerate(samples):
            if len(spans := sample.get('phrase_spans', ())):
                in_phrase = torch.stack([find_span_tokens(tokens, index, span) for span in spans])
                weights = in_phrase / in_phrase.sum(dim=1, keepdim=True).clamp(min=1)
                owners.append(sample)
                means.append((weights[..., None, None] * maps[index]).sum(1))
        if not owners:
            return
        phrase_maps = torch.cat(means)
        best_boxes = self._decode_boxes(phrase_maps, size).split([len(mean) for mean in means])
        instances = iter(self.head.instances(phrase_maps, size))
        for sample, best in zip(owners, best_boxes, strict=True):
            height, width = sample.get('ori_shape', size)[:2]
            sample.pred_phrase_bboxes = best * best.new_tensor([width, height] * 2)
            sample.pred_phrase_instances = [
                torch.column_stack([_rescale_boxes(boxes, size, (height, width)), scores])
                for boxes, scores in islice(instances, len(best))
            ]

    def _add_instances(self, samples: Sequence[DataSample], size: tuple[int, ...]) -> None:
        """Decode the objects in `pred_affinity`, for the samples that need them."""
        samples = [s for s in samples if self.min_score is not None or _needs_instances(s)]
        if not samples:
            return
        maps = torch.stack([sample.pred_affinity for sample in samples])
        for sample, (boxes, scores) in zip(samples, self.head.instances(maps, size), strict=True):
            height, width = sample.get('ori_shape', size)[:2]
            sample.pred_instance_bboxes = _rescale_boxes(boxes, size, (height, width))
            sample.pred_instance_scores = scores
            sample.min_score = DEFAULT_MIN_SCORE if self.min_score is None else self.min_score

    def _decode_boxes(self, maps: Tensor, size: tuple[int, ...]) -> Tensor:
        """Decode maps over inputs of (height, width) `size` to xyxy boxes `(N, 4)` in 0..1."""
        boxes = self.head.boxes(maps, size)
        return boxes / boxes.new_tensor(size[::-1] * 2)

    def needs_pixels(self, mode: str) -> bool:
        """Return True only for prediction with `zoom`, whose second pass crops the image."""
        return mode == 'predict' and self.zoom is not None

    def forward_onnx(self, image: ImageTokens, text: TextTokens) -> dict[str, Tensor]:
        """Compute `affinity` `(B, rows, columns)` and `score` `(B,)`.

        The exporter adds the box search to the ONNX graph.
        """
        if self.zoom is not None:
            raise InputError(
                'The model sets zoom, whose second pass cannot be exported. Export the first '
                'alone with --cfg-options model.zoom=None.'
            )
        cls_row = text.states.new_zeros(text.states.shape[0], 1, dtype=torch.long)
        encoding = self.backbone.fuse(image, text, cls_row)
        cosines = cosine_affinity(encoding.text, encoding.patches)[:, 0]
        return dict(affinity=cosines.unflatten(1, encoding.grid), score=cosines.amax(dim=1))

    def resolved_arguments(self) -> dict[str, dict[str, Any]]:
        """Add the head's activation to the arguments that a checkpoint stores.

        A checkpoint then predicts the same boxes even if the default activation changes.
        """
        arguments = super().resolved_arguments()
        if isinstance(self.head, AffinityGroundingHead):
            arguments['head'] = {'activation': self.head.activation}
        return arguments

    def adopt(self, fields: CheckpointMetadata) -> None:
        """Use a grounding checkpoint's threshold and activation, unless the config sets them."""
        super().adopt(fields)
        self.calibrate(**fields.get('instances', {'min_score': None}))
        stored = fields.get('model', {})
        is_grounding = fields.get('task') in (None, type(self).__name__)
        # The activation that suits SigLIP's own map does not suit a model trained from it.
        is_bare_siglip = stored.get('backbone', {}).get('depth') == 0
        if is_grounding and not is_bare_siglip and not self._has_activation_config:
            # Checkpoints that record none were made when 'minmax' was the default.
            self.head.activation = (stored.get('head') or {}).get('activation', 'minmax')
