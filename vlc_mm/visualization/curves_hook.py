"""Keeps `curves.png`, a picture of a run's losses and validation scores, in its work directory.

The points are kept in the message hub, so that each checkpoint holds the curves that led to it, and
a run that resumes or branches from it continues them.
"""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from vlc_mm.files import atomic_write, remove_partials
from vlc_mm.visualization.curves import Best, Curves, plot_curves

CURVES_FILE = 'curves.png'
FORMAT_VERSION = 1
_KEY = 'vlc_mm_curves'
_MAX_POINTS = 400
_MIN_SECONDS_BETWEEN_PICTURES = 5


def _merge(first: list[float], second: list[float]) -> list[float]:
    count = first[2] + second[2]
    return [*((first[i] * first[2] + second[i] * second[2]) / count for i in (0, 1)), count]


def add_point(points: list[list[float]], update: int, value: float) -> None:
    """Extend a curve of `[mean update, mean value, count]`, which never exceeds `_MAX_POINTS`.

    All points but the last stand for equally many values. When the curve is full, pairs are merged.
    """
    point = [update, value, 1]
    if points and points[-1][2] < points[0][2]:
        points[-1] = _merge(points[-1], point)
        return
    if len(points) == _MAX_POINTS:
        points[:] = map(_merge, points[::2], points[1::2])
    points.append(point)


def list_best_checkpoints(runner: Runner) -> list[Best]:
    """Return the run's best checkpoint for each score in `save_best`, if it has one yet."""
    hub, found = runner.message_hub, []
    validation = hub.get_info(_KEY, {}).get('validation', {})
    hooks = (hook for hook in runner.hooks if isinstance(hook, CheckpointHook) and hook.save_best)
    for names in (hook.key_indicators for hook in hooks):
        for name in names:
            suffix = f'_{name}' if len(names) > 1 else ''
            path, score = hub.get_info(f'best_ckpt{suffix}'), hub.get_info(f'best_score{suffix}')
            if path and score is not None:
                # Among equal scores, the file's name tells which it is, unless it counts epochs.
                ties = [update for update, value in validation.get(name, ()) if value == score]
                named = [u for u in ties if re.search(rf'\D0*{u}\D*$', path)]
                found.append(Best(name, float(score), next(iter(named + ties), None), path))
    return found


class CurvesHook(Hook):
    """Records the curves on rank 0, and redraws them after each validation and save.

    A picture that falls due within a few seconds of the last one is put off for that long.
    """

    priority = 'LOW'  # After hooks that add scores, but before the checkpoint that must hold them.

    def __init__(self) -> None:
        self._training: Curves = {}
        self._validation: Curves = {}
        self._is_training = self._is_due = self._has_news = False
        self._drawn_at = 0.0

    @master_only
    def before_train(self, runner: Runner) -> None:
        """Take up the curves of the checkpoint that the run resumes from, if it has any."""
        stored = runner.message_hub.get_info(_KEY) or {}
        if stored.get('format_version') != FORMAT_VERSION:
            stored = dict(format_version=FORMAT_VERSION, training={}, validation={})
        runner.message_hub.update_info(_KEY, stored)
        self._training, self._validation = stored['training'], stored['validation']
        self._is_training, self._drawn_at = True, time.monotonic()
        self._has_news = bool(self._training)  # A branch has no picture yet.
        remove_partials(runner.work_dir, CURVES_FILE)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        """Draw the picture, if the last update was saved."""
        self._draw_if_due(runner)

    @master_only
    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: dict | None = None
    ) -> None:
        """Record the losses and rewards from the message hub, which waits for no device."""
        scalars = runner.message_hub.log_scalars
        for name in (name for name in outputs or () if re.search('loss|^reward', name)):
            history = scalars.get(f'train/{name}')
            if history is not None and math.isfinite(value := float(history.current())):
                add_point(self._training.setdefault(name, []), runner.iter + 1, value)
                self._has_news = True

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        """Record the scores. A validation that is redone after a resume replaces its first."""
        if not self._is_training:
            return
        for name, value in (metrics or {}).items():
            value = value.item() if getattr(value, 'shape', None) in [(), (1,)] else value
            if isinstance(value, Real) and math.isfinite(value):
                earlier = [p for p in self._validation.get(name, ()) if p[0] < runner.iter]
                self._validation[name] = [*earlier, [runner.iter, float(value)]]
                self._is_due = self._has_news = True

    def after_val(self, runner: Runner) -> None:
        """Draw the picture, now that the best checkpoint has been chosen."""
        self._draw_if_due(runner)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """Have the picture drawn afterwards. A preempted run has little time, and saves first."""
        self._is_due = self._is_training

    def after_train(self, runner: Runner) -> None:
        """Draw the whole run."""
        self._draw(runner)
        self._is_training = False

    @contextmanager
    def draw_on_exit(self, runner: Runner) -> Iterator[None]:
        """Also draw when Ctrl-C, a signal or an error ends the block. No hook is called then."""
        try:
            yield
        finally:
            self.after_train(runner)

    def _draw_if_due(self, runner: Runner) -> None:
        if self._is_due and time.monotonic() - self._drawn_at >= _MIN_SECONDS_BETWEEN_PICTURES:
            self._draw(runner)

    def _draw(self, runner: Runner) -> None:
        has_news, self._has_news, self._is_due = self._has_news, False, False
        if not has_news:
            return
        path = Path(runner.work_dir, CURVES_FILE)
        try:
            best = list_best_checkpoints(runner)
            picture = plot_curves(self._training, self._validation, best, runner.max_iters)
            with atomic_write(path) as file:
                picture.save(file, 'PNG', compress_level=1)
        except Exception as error:  # No picture is worth a training run.
            reason = getattr(error, 'strerror', None) or f'{type(error).__name__}: {error}'
            runner.logger.warning(f'{path} cannot be drawn ({reason}). Training is not affected.')
        self._drawn_at = time.monotonic()
