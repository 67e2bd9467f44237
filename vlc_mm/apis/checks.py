"""Checks made before the first step, to spare a wasted run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from vlc_mm.checkpoints import description
from vlc_mm.errors import InputError
from vlc_mm.models.tasks.base import VLCTask


def _task(runner: Runner) -> VLCTask | None:
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    return model if isinstance(model, VLCTask) else None


def _require_task(task: VLCTask, kind: str, source: str) -> None:
    if kind not in (type(task).__name__, description.UNDESCRIBED):
        raise InputError(
            f'{source} holds {kind} weights, and the config is for {type(task).__name__}. Use the '
            f'config that trained it, or first train from it with --cfg-options load_from={source}'
        )


class StartChecks(Hook):
    priority = 'HIGHEST'

    def __init__(self) -> None:
        self.started = False
        self._size_checked = False

    @contextmanager
    def explaining(self, config_file: str | None) -> Iterator[None]:
        """MMEngine meets a mistyped key or value with whatever its constructors happen to raise."""
        try:
            yield
        except (TypeError, KeyError, ValueError, AttributeError, AssertionError, OSError) as error:
            if self.started or isinstance(error, InputError):
                raise
            reason = ' '.join(str(error).split())
            raise InputError(
                f'The run cannot be set up ({type(error).__name__}: {reason}). '
                f'Check {config_file or "the config"} and any --cfg-options.'
            ) from error

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if not runner.cfg.get('resume'):
            return
        source = runner.cfg.load_from
        if not {'optimizer', 'message_hub'} <= set(checkpoint):
            raise InputError(
                f'{source} holds weights but no training state to resume. '
                f'Start from it with --cfg-options load_from={source}'
            )
        packed = checkpoint.get('state_dict', {}).get(description.KEY)
        if (task := _task(runner)) is not None and packed is not None:
            _require_task(task, description.unpack(packed, source)['task'], source)

    def before_train(self, runner: Runner) -> None:
        self.started = True
        task = _task(runner)
        if task is None or 'backbone.text_embed.words' not in getattr(task.load_report, 'new', ()):
            return
        if (runner.cfg.optim_wrapper.get('paramwise_cfg') or {}).get('layer_decay_rate', 1) < 1:
            runner.logger.warning(
                'The text embeddings are untrained, and layer decay will all but freeze them. '
                'Give a pretrained VLC with --cfg-options load_from=CHECKPOINT, or use '
                'vlc_base_grounding_from_mae.py.'
            )

    def before_test(self, runner: Runner) -> None:
        self.started = True
        if (task := _task(runner)) is None or (report := task.load_report) is None:
            return
        _require_task(task, report.kind, report.source)
        if report.new:
            raise InputError(
                f'{report.source} has no {report.new[0]}, which would be tested untrained. '
                'Use the config that trained it.'
            )
        if 'backbone.patch_embed.positions' in report.resized:
            runner.logger.warning(
                f'{report.source} was trained at another image size, which changes its scores. '
                'Give that size with --cfg-options image_size=SIZE.'
            )

    def _before_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, mode: str = 'train'
    ) -> None:
        if self._size_checked or (task := _task(runner)) is None:
            return
        self._size_checked = True
        size = data_batch['inputs'][0].shape[-2:]
        if task.backbone.grid_of(size) != task.backbone.grid:
            runner.logger.warning(
                f'The pipeline gives images of {size[0]} x {size[1]}, which is not '
                'model.backbone.img_size. --cfg-options image_size=SIZE sets both.'
            )
