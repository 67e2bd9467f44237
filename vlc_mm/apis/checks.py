"""Checks made before the first step, to spare a wasted run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from vlc_mm.checkpoints import description
from vlc_mm.engine.wrappers import unwrapped
from vlc_mm.errors import InputError
from vlc_mm.models import VLCVQA, VLCBackbone, VLCGrounding, VLCTask


def _task(runner: Runner) -> VLCTask | None:
    model = unwrapped(runner.model)
    return model if isinstance(model, VLCTask) else None


def _require_task(task: VLCTask, kind: str, source: str) -> None:
    if kind not in (type(task).__name__, description.UNDESCRIBED):
        raise InputError(
            f'{source} holds {kind} weights, and the config is for {type(task).__name__}. Use the '
            f'config that trained it, or first train from it with --cfg-options load_from={source}'
        )


def require_trained(model: Any, untouched: Sequence[str] = ()) -> None:
    """Refuse to predict with a part that the checkpoint did not train.

    `untouched` are the weights that the load did not set, where the model keeps no report of them.
    """
    own = isinstance(model, VLCTask)
    backbone: Any = getattr(model, 'backbone', None)
    if not own and not isinstance(backbone, VLCBackbone):
        return
    if (report := (model if own else backbone).load_report) is None:
        return
    new = report.new if own else untouched
    # Grounding has no weights of its own to show that it was trained.
    if own and (new or isinstance(model, VLCGrounding)):
        _require_task(model, report.kind, report.source)
    if new:
        raise InputError(
            f'{report.source} has no {new[0]}, which would be tested untrained. '
            'Use the config that trained it.'
        )


class StartChecks(Hook):
    priority = 'HIGHEST'

    def __init__(self) -> None:
        self.started = False
        self._size_checked = False
        self._stored: set[str] = set()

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
        state = checkpoint.get('state_dict', checkpoint)
        self._stored = {str(name).removeprefix('module.') for name in state}
        if not runner.cfg.get('resume'):
            return
        source = runner.cfg.load_from
        if not {'optimizer', 'message_hub'} <= set(checkpoint):
            raise InputError(
                f'{source} holds weights but no training state to resume. '
                f'Start from it with --cfg-options load_from={source}'
            )
        packed = state.get(description.KEY)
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
                'the optim_wrapper of vlc_base_grounding_from_mae.py.'
            )

    def before_test(self, runner: Runner) -> None:
        self.started = True
        model = unwrapped(runner.model)
        require_trained(
            model,
            [
                name
                for name, _ in model.named_parameters()
                if name.startswith('head.') and name not in self._stored
            ],
        )
        if (task := _task(runner)) is None or (report := task.load_report) is None:
            return
        if isinstance(task, VLCVQA):
            task.answers  # noqa: B018  (It raises where there are none.)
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
        image = data_batch['inputs'][0]
        size = (image[0] if isinstance(image, list | tuple) else image).shape[-2:]
        if task.backbone.embedding != 'vilt' and task.backbone.grid_of(size) != task.backbone.grid:
            runner.logger.warning(
                f'The pipeline gives images of {size[0]} x {size[1]}, which is not '
                'model.backbone.img_size. --cfg-options image_size=SIZE sets both.'
            )
