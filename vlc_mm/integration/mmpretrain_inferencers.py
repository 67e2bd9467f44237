"""Makes MMPretrain's inferencers check our models' checkpoints, and batch images of any size.

Its `FeatureExtractor` also needs another `forward`, because it knows only classifiers.
"""

import warnings
from functools import wraps
from typing import Any

import torch
from mmengine.dataset import default_collate, pseudo_collate
from mmengine.model import BaseModel
from mmpretrain.apis import feature_extractor, nlvr, visual_question_answering
from mmpretrain.apis.base import BaseInferencer

from vlc_mm.errors import InputError
from vlc_mm.integration.dispatch import enter_our_run_if, replace_in_our_runs, uses_vlc_mm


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


def apply() -> bool:
    """Wrap the construction of every inferencer, and the batching of those that take any size."""
    for module in (feature_extractor, nlvr, visual_question_answering):
        replace_in_our_runs(module, 'default_collate', f'{__name__}:collate_any_size')
    _wrap_feature_extractor()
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
