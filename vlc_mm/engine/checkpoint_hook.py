"""Saving that leaves a whole checkpoint behind, whenever it is interrupted."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast_object_list
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from vlc_mm.checkpoints.latest import note_saving_job
from vlc_mm.engine.divergence import find_nonfinite_weight
from vlc_mm.engine.optimizer import ZeroAdamW
from vlc_mm.errors import InputError
from vlc_mm.files import remove_partials

# MMEngine stores every logged value, and copies them all to add one.
_HISTORY = 2000


class _DeferredRemoval:
    """A file backend that only notes what it is asked to remove."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.doomed: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def remove(self, path: str) -> None:
        self.doomed.append(path)


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """MMEngine's `CheckpointHook`, which removes old checkpoints only once the new one is whole.

    It gathers a sharded optimiser, refuses weights that are not finite, and lets no rank go on or
    exit before the file is written.
    """

    file_backend: Any

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        self._saved_step = runner.iter
        if runner.iter and (resumed := runner.message_hub.get_info('last_ckpt')):
            self.last_ckpt = resumed
        if runner.rank == 0:
            remove_partials(self.out_dir, f'*{Path(self.filename_tmpl).suffix}')

    def save_now(self, runner: Runner) -> None:
        """Save between two updates, unless that has been done."""
        if self._saved_step != runner.iter:
            runner.logger.info(f'Saving checkpoint at {runner.iter} iterations')
            meta = dict(epoch=runner.epoch, iter=runner.iter)
            self._save_checkpoint_with_step(runner, runner.iter, meta)

    @contextmanager
    def _removing_afterwards(self) -> Iterator[None]:
        backend = self.file_backend
        self.file_backend = deferred = _DeferredRemoval(backend)
        try:
            yield
        finally:
            self.file_backend = backend
        kept = [self.last_ckpt, getattr(self, 'best_ckpt_path', None)]
        for path in deferred.doomed:
            if path not in [*kept, *getattr(self, 'best_ckpt_path_dict', {}).values()]:
                backend.remove(path)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict) -> None:
        with self._removing_afterwards():
            super()._save_best_checkpoint(runner, metrics)

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict) -> None:
        if name := find_nonfinite_weight(runner.model):
            raise InputError(
                f'Training has diverged: {name} is not finite after update {step}, which was not '
                'saved. Continue with --resume and a lower optim_wrapper.optimizer.lr.'
            )
        for history in runner.message_hub.log_scalars.values():
            history.max_length = _HISTORY
        optimizer = getattr(runner.optim_wrapper, 'optimizer', None)
        if self.save_optimizer and isinstance(optimizer, ZeroAdamW):
            optimizer.gather()
        failure: list[str | None] = [None]
        try:
            with self._removing_afterwards():
                super()._save_checkpoint_with_step(runner, step, meta)
                if runner.rank == 0:
                    note_saving_job(runner.work_dir)
        except InputError as error:
            failure = [str(error)]
        except OSError as error:
            failure = [f'Saving in {self.out_dir} failed ({error}). Make room, then use --resume.']
        broadcast_object_list(failure)
        if failure[0]:
            raise InputError(failure[0])
        self._saved_step = step
