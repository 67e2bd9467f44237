"""Lets validation and testing encode an image once, even if its texts span several batches."""

from contextlib import ExitStack
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.models import VLCTask


class StemMemoryHook(Hook):
    """Holds `VLCTask.reuse_image_stems` open for each pass over the validation or test data."""

    def __init__(self) -> None:
        self._contexts = ExitStack()

    def _before_epoch(self, runner: Runner, mode: str = 'train') -> None:
        if mode != 'train' and isinstance(model := unwrap_model(runner.model), VLCTask):
            self._contexts.enter_context(model.reuse_image_stems())

    def _after_epoch(self, runner: Runner, mode: Any = 'train') -> None:
        self._contexts.close()
