"""Makes MMPretrain's inferencers check our models' checkpoints, and batch images of any size.

Its `FeatureExtractor` also needs another `forward`, because it knows only classifiers, and its
`VisualGroundingInferencer` is extended to return several boxes for a phrase, or none.
"""

import os
import warnings
from functools import wraps
from importlib import import_module
from typing import Any

import numpy as np
import torch
from mmcv.image import imread
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.model import BaseModel
from mmpretrain.apis import feature_extractor, nlvr, visual_grounding, visual_question_answering
from mmpretrain.apis.base import BaseInferencer

from vlc_mm.errors import InputError
from vlc_mm.integration.dispatch import enter_our_run_if, replace_in_our_runs, uses_vlc_mm

_MODULES_THAT_READ_IMAGES = (
    *('feature_extractor', 'image_caption', 'image_classification', 'multimodal_retrieval'),
    *('nlvr', 'visual_grounding', 'visual_question_answering'),
)


def imread_or_heic(image: Any, *args: Any, **kwargs: Any) -> np.ndarray:
    """Read an image with MMCV's `imread`, except for a HEIC file, which OpenCV cannot decode."""
    from vlc_mm.datasets.images import HEIC_SUFFIXES, read_bgr

    if isinstance(image, str | os.PathLike) and str(image).lower().endswith(HEIC_SUFFIXES):
        return read_bgr(os.fspath(image))
    return imread(image, *args, **kwargs)


def collate_any_size(samples: list[dict]) -> Any:
    """Stack images of one size. Leave others, such as ViLT's, for the preprocessor to pad."""
    shapes: set[Any] = set()
    for sample in samples:
        inputs = sample.get('inputs')
        images = inputs if isinstance(inputs, list) else [inputs]
        shapes.update(getattr(image, 'shape', None) for image in images)
    return pseudo_collate(samples) if len(shapes) > 1 else default_collate(samples)


def _check_loaded_weights(model: Any) -> None:
    """Make the checks of `tools/test.py`. Only our models have a `load_report`."""
    if (report := getattr(model, 'load_report', None)) is None:
        return
    model.require_trained()
    if report.other_image_size:
        warnings.warn(
            f'{report.source} was trained at another image size, which changes its predictions. '
            "Give the model as vlc_mm.apis.load_config(CONFIG, {'image_size': SIZE}).",
            stacklevel=3,
        )


@torch.no_grad()
def _extract_features(model: Any, batch: dict, stage: str = 'neck') -> list[tuple[torch.Tensor]]:
    """Return each image's `(C, rows, columns)` or vector in a tuple, as a classifier would."""
    from vlc_mm.features import embed_images

    if stage not in ('backbone', 'neck', 'pre_logits'):
        raise InputError(f"stage is {stage!r}. Give 'backbone' for patches, or else 'neck'.")
    vectors, maps = embed_images(model, batch, with_patches=stage == 'backbone')
    if stage == 'backbone':
        return [(patches.permute(2, 0, 1),) for patches in maps]
    return [(vector,) for vector in vectors]


def _wrap_feature_extractor() -> None:
    stock_forward = feature_extractor.FeatureExtractor.forward

    @wraps(stock_forward)
    def forward(self: Any, inputs: Any, **kwargs: Any) -> Any:
        # Another package's model on our backbone has a preprocessor that MMPretrain understands.
        if not uses_vlc_mm(getattr(self.model, 'data_preprocessor', None)):
            return stock_forward(self, inputs, **kwargs)
        return _extract_features(self.model, inputs, **kwargs)

    feature_extractor.FeatureExtractor.forward = forward


def _select_found(sample: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the boxes and the scores that reach the model's threshold."""
    is_found = sample.pred_instance_scores >= sample.min_score
    return sample.pred_instance_bboxes[is_found], sample.pred_instance_scores[is_found]


def _wrap_grounding_inferencer() -> None:
    inferencer = visual_grounding.VisualGroundingInferencer
    stock_visualize, stock_postprocess = inferencer.visualize, inferencer.postprocess

    def has_threshold(model: Any) -> bool:
        return getattr(model, 'min_score', None) is not None and uses_vlc_mm(model)

    @wraps(stock_visualize)
    def visualize(self: Any, ori_inputs: list, preds: list, *args: Any, **kwargs: Any) -> Any:
        if has_threshold(self.model):
            preds = [sample.new(pred_bboxes=_select_found(sample)[0]) for sample in preds]
        return stock_visualize(self, ori_inputs, preds, *args, **kwargs)

    @wraps(stock_postprocess)
    def postprocess(self: Any, preds: list, *args: Any, **kwargs: Any) -> Any:
        results = stock_postprocess(self, preds, *args, **kwargs)
        if has_threshold(self.model) and results is not preds:
            for result, (boxes, scores) in zip(results, map(_select_found, preds), strict=True):
                result.update(boxes=boxes, scores=scores, found=bool(len(boxes)))
        return results

    inferencer.visualize, inferencer.postprocess = visualize, postprocess


def apply() -> bool:
    """Wrap the construction of every inferencer, and the batching of those that take any size."""
    for module in (feature_extractor, nlvr, visual_question_answering):
        replace_in_our_runs(module, 'default_collate', f'{__name__}:collate_any_size')
    for name in _MODULES_THAT_READ_IMAGES:
        module = import_module(f'mmpretrain.apis.{name}')
        replace_in_our_runs(module, 'imread', f'{__name__}:imread_or_heic')
    _wrap_feature_extractor()
    _wrap_grounding_inferencer()
    extractor = feature_extractor.FeatureExtractor  # It does not call its base class's `__call__`.
    for inferencer in (BaseInferencer, extractor):
        inferencer.__call__ = enter_our_run_if(
            lambda self, *args, **kwargs: uses_vlc_mm(self.model), inferencer.__call__
        )
    stock_init = BaseInferencer.__init__

    @wraps(stock_init)  # `inference_model` reads the signature.
    def init(self: Any, model: Any, pretrained: Any = True, *args: Any, **kwargs: Any) -> None:
        stock_init(self, model, pretrained, *args, **kwargs)
        try:
            _check_loaded_weights(self.model)
        except InputError as error:
            if isinstance(pretrained, str) or not isinstance(model, BaseModel):
                raise
            # A model that was passed in built may have been trained after it was loaded.
            warnings.warn(f'Unless the model has been trained since: {error}', stacklevel=2)

    BaseInferencer.__init__ = init
    return True
