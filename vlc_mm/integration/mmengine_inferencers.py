"""Gives our loader to inferencers built on MMEngine's, such as MMDetection's on a `VLCBackbone`."""

from functools import wraps
from typing import Any
from unittest import mock

from mmengine.infer import BaseInferencer

from vlc_mm.integration.dispatch import enter_our_run_if, uses_vlc_mm


def _is_our_config(cfg: Any, *args: Any, **kwargs: Any) -> bool:
    return uses_vlc_mm(cfg.get('model'), cfg.get('default_scope'))


def apply() -> bool:
    """Wrap the step in which an inferencer reads its checkpoint, before it has built the model."""
    stock_init = BaseInferencer.__init__

    @wraps(stock_init)
    def init(self: BaseInferencer, *args: Any, **kwargs: Any) -> None:
        # Subclasses override `_init_model`, so it is wrapped on the instance.
        init_model = enter_our_run_if(_is_our_config, self._init_model)
        with mock.patch.object(self, '_init_model', init_model):
            stock_init(self, *args, **kwargs)

    BaseInferencer.__init__ = init
    return True
