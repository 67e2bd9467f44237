"""MMPretrain's inferencers stack images of one size only, and predict with whatever loaded."""

import warnings
from functools import wraps
from typing import Any

from mmengine.dataset import default_collate, pseudo_collate
from mmengine.model import BaseModel
from mmpretrain.apis import nlvr, visual_question_answering
from mmpretrain.apis.base import BaseInferencer

from vlc_mm.errors import InputError


def _collate(samples: list[dict]) -> Any:
    """ViLT's images keep their proportions, and the model's preprocessor pads them."""
    inputs = [sample.get('inputs') for sample in samples]
    images = [image for own in inputs for image in (own if isinstance(own, list) else [own])]
    unequal = len({getattr(image, 'shape', None) for image in images}) > 1
    return (pseudo_collate if unequal else default_collate)(samples)


def _check_loaded(model: Any) -> None:
    """What `tools/test.py` checks. Other packages' models have no such report."""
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
    nlvr.default_collate = visual_question_answering.default_collate = _collate
    construct = BaseInferencer.__init__

    @wraps(construct)  # `inference_model` reads the signature.
    def checked(self: Any, model: Any, pretrained: Any = True, *args: Any, **kwargs: Any) -> None:
        construct(self, model, pretrained, *args, **kwargs)
        try:
            _check_loaded(self.model)
        except InputError as error:
            if isinstance(pretrained, str) or not isinstance(model, BaseModel):
                raise
            warnings.warn(f'Unless the model has been trained since: {error}', stacklevel=2)

    BaseInferencer.__init__ = checked
    return True
