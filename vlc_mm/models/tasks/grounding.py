"""Grounding by the affinities between tokens and patches (section 5.2.3)."""

from collections.abc import Sequence
from typing import Any

import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from vlc_mm.checkpoints.metadata import CheckpointMetadata
from vlc_mm.errors import InputError
from vlc_mm.models.backbones.staged import Images, ImageTokens, TextTokens
from vlc_mm.models.heads.grounding import AffinityGroundingHead, tokens_in_span
from vlc_mm.models.tasks.base import VLCTask
from vlc_mm.models.tasks.spec import TaskSpec
from vlc_mm.ops import cosine_affinity
from vlc_mm.ops.masking import true_positions
from vlc_mm.ops.patches import gather_rows
from vlc_mm.ops.zoom import LazyMask, crop_windows, windows_around
from vlc_mm.text import Tokens


def _grounding_outputs(sample: DataSample) -> dict[str, Any]:
    return dict(
        score=float(sample.pred_score),
        affinity=sample.pred_affinity.float().cpu().numpy(),
        box=tuple(sample.pred_bboxes[0].tolist()),
        recipe=sample.mask_recipe,
    )


@MODELS.register_module()
class VLCGrounding(VLCTask):
    """Finds what a text refers to. The input is the whole image, stretched to the input size.

    Args:
        head: The config of an `AffinityGroundingHead`.
        zoom: If set, predict again on a window this many times the size of the first box.
    """

    spec = TaskSpec('ground', outputs=_grounding_outputs, onnx_task='grounding')
    has_head_weights = False

    def __init__(
        self, backbone: dict, head: dict | None = None, zoom: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(backbone, **kwargs)
        if zoom is not None and (isinstance(zoom, bool) or zoom < 1):
            raise InputError(
                f"zoom is {zoom}. Give the window's size in boxes, such as 2, or None."
            )
        self.head = MODELS.build({'type': AffinityGroundingHead, **(head or {})})
        self.zoom = zoom
        self._activation_is_set = 'activation' in (head or {})

    def resolved_arguments(self) -> dict[str, dict[str, Any]]:
        """The decoder's activation too, so that a later default changes no checkpoint's boxes."""
        arguments = super().resolved_arguments()
        if isinstance(self.head, AffinityGroundingHead):
            arguments['head'] = {'activation': self.head.activation}
        return arguments

    def adopt(self, fields: CheckpointMetadata) -> None:
        """Unless the config names an activation, take that of a grounding checkpoint."""
        super().adopt(fields)
        stored = fields.get('model', {})
        is_grounding = fields.get('task') in (None, type(self).__name__)
        # What suits SigLIP's own map does not suit a model that is trained from it.
        is_bare_siglip = stored.get('backbone', {}).get('depth') == 0
        if is_grounding and not is_bare_siglip and not self._activation_is_set:
            # Checkpoints that record none were made when 'minmax' was the default.
            self.head.activation = (stored.get('head') or {}).get('activation', 'minmax')

    def needs_pixels(self, mode: str) -> bool:
        """Only the second pass of `zoom` does."""
        return mode == 'predict' and self.zoom is not None

    def affinity(self, images: Images, tokens: Tokens, rows: Tensor) -> Tensor:
        """Cosine maps `(B, R, rows, columns)` of the tokens at `rows` `(B, R)`."""
        image, text = self.image_tokens(images), self.text_tokens(tokens.ids, tokens.mask)
        encoding = self.backbone.fuse(image, text, self.on_device(rows))
        return cosine_affinity(encoding.text, encoding.patches).unflatten(2, encoding.grid)

    def loss(self, images: Images, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        tokens = self.tokenize([sample.text for sample in data_samples])
        targets, annotated = self.head.targets(data_samples, tokens, self.grid_of(images))
        rows = true_positions(annotated)
        loss = self.head.loss(
            self.affinity(images, tokens, rows).flatten(2),
            self.on_device(gather_rows(targets, rows)),
            self.on_device(annotated.gather(1, rows)),
        )
        if self.targets_per_batch:
            loss = loss * (int(annotated.sum()) / self.targets_per_batch)
        return {'loss_affinity': loss}

    def forward_onnx(self, image: ImageTokens, text: TextTokens) -> dict[str, Tensor]:
        """Compute `affinity` `(B, rows, columns)` and `score` `(B,)`. Export appends the box."""
        if self.zoom is not None:
            raise InputError(
                'The model sets zoom, whose second pass cannot be exported. Export the first '
                'alone with --cfg-options model.zoom=None.'
            )
        cls_row = text.states.new_zeros(text.states.shape[0], 1, dtype=torch.long)
        encoding = self.backbone.fuse(image, text, cls_row)
        cosines = cosine_affinity(encoding.text, encoding.patches)[:, 0]
        return dict(affinity=cosines.unflatten(1, encoding.grid), score=cosines.amax(dim=1))

    def count_targets(self, samples: Sequence[DataSample]) -> int:
        tokens = self.tokenizer([sample.text for sample in samples], self.backbone.max_text_length)
        return int(self.head.targets(samples, tokens, (1, 1))[1].sum())

    def predict(self, images: Any, data_samples: Sequence[DataSample]) -> list[DataSample]:
        """Ground each text, in the pixels of `ori_shape`.

        Sets `pred_bboxes` `(1, 4)`, `pred_masks` `(1, H, W)`, `pred_score` `(1,)` (the greatest
        cosine), `pred_affinity` `(rows, columns)` of the whole image, and `pred_phrase_bboxes`
        `(K, 4)` where the sample has K `phrase_spans`. With `defers_mask`, a `mask_recipe` stands
        in for the mask.
        """
        for sample in data_samples:
            if not sample.get('text', '').strip():
                image = sample.get('img_path', 'an image')
                raise InputError(f'The expression for {image} is empty. Say what to find.')
        tokens = self.tokenize([sample.text for sample in data_samples])
        grid, patch_size = self.grid_of(images), self.backbone.patch_size
        size = (grid[0] * patch_size, grid[1] * patch_size)
        extent = self.on_device(torch.tensor([size[1], size[0]] * 2, dtype=torch.float32))
        with_phrases = any(len(sample.get('phrase_spans', ())) for sample in data_samples)
        rows = torch.arange(tokens.ids.shape[1] if with_phrases else 1).expand(len(images), -1)
        token_maps = self.affinity(images, tokens, rows)

        maps = token_maps[:, 0]
        boxes = self.head.boxes(maps, size) / extent
        windows = boxes.new_tensor([0, 0, 1, 1]).expand_as(boxes)
        if self.zoom is not None:
            windows = windows_around(boxes, self.zoom)
            maps = self.affinity(crop_windows(images, windows), tokens, rows[:, :1])[:, 0]
            origins, spans = windows[:, :2], windows[:, 2:] - windows[:, :2]
            boxes = origins.repeat(1, 2) + self.head.boxes(maps, size) / extent * spans.repeat(1, 2)

        for index, sample in enumerate(data_samples):
            height, width = sample.get('ori_shape', size)[:2]
            original = boxes.new_tensor([width, height] * 2)
            sample.pred_bboxes = boxes[index, None] * original
            sample.pred_score = maps[index].max()[None]
            sample.pred_affinity = token_maps[index, 0].clone()
            window = (windows[index] * original).tolist()
            recipe = LazyMask(maps[index], window, (height, width), self.head.masks)
            if sample.get('defers_mask'):
                sample.mask_recipe = recipe._replace(affinity=maps[index].cpu().clone())
            else:
                sample.pred_masks = recipe.mask()
            if len(phrase_spans := sample.get('phrase_spans', ())):
                members = torch.stack([tokens_in_span(tokens, index, s) for s in phrase_spans])
                weights = self.on_device(members / members.sum(dim=1, keepdim=True).clamp(min=1))
                pooled = (weights[..., None, None] * token_maps[index]).sum(dim=1)
                sample.pred_phrase_bboxes = self.head.boxes(pooled, size) / extent * original
        return list(data_samples)
