"""Makes MMPretrain's inferencers check our models' checkpoints, and batch images of any size."""

import warnings
from functools import wraps
from typing import Any

from mmengine.dataset import default_collate, pseudo_collate
from mmengine.model import BaseModel
from mmpretrain.apis import nlvr, visual_question_answering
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


def apply() -> bool:
    """Wrap the construction of every inferencer, and the batching of those for VQA and NLVR."""
    for module in (nlvr, visual_question_answering):
        replace_in_our_runs(module, 'default_collate', f'{__name__}:collate_any_size')
    BaseInferencer.__call__ = enter_our_run_if(
        lambda self, *args, **kwargs: uses_vlc_mm(self.model), BaseInferencer.__call__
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
