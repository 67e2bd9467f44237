"""A checkpoint hook that leaves an intact checkpoint behind, whenever the run is interrupted."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from mmengine.dist import broadcast_object_list
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from vlc_mm.checkpoints.latest import record_slurm_job
from vlc_mm.engine.divergence import find_nonfinite_weight
from vlc_mm.engine.optimizer import ZeroAdamW
from vlc_mm.errors import InputError
from vlc_mm.files import remove_partials

# MMEngine stores every logged value, and copies them all to add one.
_MAX_LOG_HISTORY = 2000


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """A `CheckpointHook` that removes old checkpoints only after the new one has been written.

    It also gathers a sharded optimizer's state, refuses to save non-finite weights, and lets no
    rank continue or exit before the file is written. Its arguments are `CheckpointHook`'s.
    """

    def before_train(self, runner: Runner) -> None:
        """Recall the checkpoint that was resumed, and remove partial files of killed runs."""
        super().before_train(runner)
        self._saved_step = runner.iter
        if runner.iter and (resumed := runner.message_hub.get_info('last_ckpt')):
            self.last_ckpt = resumed
        if runner.rank == 0:
            remove_partials(self.out_dir, f'*{Path(self.filename_tmpl).suffix}')

    def save_now(self, runner: Runner) -> None:
        """Save between two updates, unless the current update has been saved already."""
        if self._saved_step != runner.iter:
            runner.logger.info(f'Saving checkpoint at {runner.iter} iterations')
            meta = dict(epoch=runner.epoch, iter=runner.iter)
            self._save_checkpoint_with_step(runner, runner.iter, meta)

    @contextmanager
    def _defer_removals(self) -> Iterator[None]:
        """Delay removals until the block succeeds. MMEngine removes old files before it saves."""
        obsolete: list[str] = []
        with mock.patch.object(self.file_backend, 'remove', obsolete.append):
            yield
        kept = [self.last_ckpt, getattr(self, 'best_ckpt_path', None)]
        for path in obsolete:
            if path not in [*kept, *getattr(self, 'best_ckpt_path_dict', {}).values()]:
                self.file_backend.remove(path)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict) -> None:
        with self._defer_removals():
            super()._save_best_checkpoint(runner, metrics)

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict) -> None:
        if name := find_nonfinite_weight(runner.model):
            raise InputError(
                f'Training has diverged: {name} is not finite after update {step}, which was not '
                'saved. Continue with --resume and a lower optim_wrapper.optimizer.lr.'
            )
        for history in runner.message_hub.log_scalars.values():
            history.max_length = _MAX_LOG_HISTORY
        optimizer = getattr(runner.optim_wrapper, 'optimizer', None)
        if self.save_optimizer and isinstance(optimizer, ZeroAdamW):
            optimizer.gather()
        # Only rank 0 writes, so it tells the other ranks whether that failed.
        failure: list[str | None] = [None]
        try:
            with self._defer_removals():
                super()._save_checkpoint_with_step(runner, step, meta)
                if runner.rank == 0:
                    record_slurm_job(runner.work_dir)
        except InputError as error:
            failure = [str(error)]
        except OSError as error:
            failure = [f'Saving in {self.out_dir} failed ({error}). Make room, then use --resume.']
        broadcast_object_list(failure)
        if failure[0]:
            raise InputError(failure[0])
        self._saved_step = step
