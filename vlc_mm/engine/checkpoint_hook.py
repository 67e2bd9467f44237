"""A checkpoint hook that loses no checkpoint, whenever the run is interrupted or started again."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from unittest import mock

from mmengine.dist import broadcast_object_list
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from vlc_mm.checkpoints import latest
from vlc_mm.config_tree import nested_dicts
from vlc_mm.engine import config_dump
from vlc_mm.engine.data_changes import has_validation_changed
from vlc_mm.engine.divergence import find_nonfinite_weight
from vlc_mm.engine.main_process import run_on_main_process
from vlc_mm.engine.optimizer import ZeroAdamW
from vlc_mm.engine.work_folder import RUN_FILES, WorkFolder, copy_atomically
from vlc_mm.errors import InputError
from vlc_mm.files import remove_partials

# MMEngine stores every logged value, and copies them all to add one.
_MAX_LOG_HISTORY = 2000


def _show_stock_arguments(init: Any) -> Any:
    """Make a constructor's signature list `CheckpointHook`'s arguments in the place of `*args`."""
    *stock, _ = inspect.signature(CheckpointHook.__init__).parameters.values()
    _, _, *added = inspect.signature(init).parameters.values()
    init.__signature__ = inspect.Signature([*stock, *added])
    return init


def _set_earlier_run_aside(runner: Runner, folder: WorkFolder, needed: dict[Path, Path]) -> None:
    """Move the folder's run away, and copy the `needed` checkpoints to their new paths."""
    metrics = nested_dicts([runner.cfg.get('val_evaluator'), runner.cfg.get('test_evaluator')])
    submissions = {Path(metric['submission']) for metric in metrics if metric.get('submission')}
    outputs = [file for file in submissions if file.parent.resolve() == folder.work_dir.resolve()]
    outputs += config_dump.list_unedited_dumps(folder.work_dir)
    inputs = [*needed, *config_dump.list_config_files(runner.cfg)]
    if moved_to := folder.set_aside(outputs, inputs, runner.log_dir):
        checkpoints = folder.checkpoint_dir / moved_to.name
        detail = '' if checkpoints == moved_to else f', and its checkpoints to {checkpoints}'
        runner.logger.warning(f'The earlier run in this folder was moved to {moved_to}{detail}.')
    for source, target in needed.items():
        if source.resolve() != target.resolve():
            copy_atomically(source, target)


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """A `CheckpointHook` that never loses a checkpoint when a run is interrupted or restarted.

    Files are written atomically, and an old checkpoint is removed only after the new one is saved.
    The hook gathers the state of a sharded optimizer, and raises an error instead of saving weights
    that are not finite. In the work directory, the files `last_checkpoint`, `best_checkpoint` and
    `last_config` name the current files. The directory can be moved or copied.

    A run that does not continue from the directory's latest checkpoint first moves the previous run
    to a subfolder, `earlier_run_N`. Your own files and the feature cache stay in place. If you
    resume from a checkpoint in another directory, that checkpoint and its run's best checkpoint are
    copied into this run. If you resume with another validation set, a new best checkpoint is
    chosen.

    If `out_dir` is set, checkpoints are saved in `out_dir/NAME`, where NAME is the work directory's
    name. Files in an object store cannot be moved, so a new run raises an error if a previous run
    saved its checkpoints at the same place in the store.

    Args:
        *args: Arguments of MMEngine's `CheckpointHook`.
        prefer_best: Load the best checkpoint, instead of the latest, when the work directory is
            given in place of a checkpoint file. The first metric in `save_best` decides which is
            best. Resuming always uses the latest checkpoint.
        **kwargs: Arguments of MMEngine's `CheckpointHook`, such as `interval`, `max_keep_ckpts`
            and `save_best`.
    """

    @_show_stock_arguments
    def __init__(self, *args: Any, prefer_best: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.prefer_best = prefer_best
        self._resumed_file: Path | None = None
        for key in self.args:  # `CheckpointHook` passes unknown keys on at its first save.
            known = list(inspect.signature(SafeCheckpointHook).parameters)
            guess = ''.join(f' Did you mean {name}?' for name in get_close_matches(key, known, 1))
            raise InputError(f'default_hooks.checkpoint has no {key}.{guess or " Remove it."}')
        if self.interval % 1:
            raise InputError(
                f'default_hooks.checkpoint.interval is {self.interval}. Give a whole number. A '
                'checkpoint is also saved before each validation.'
            )
        if self.filename_tmpl.count('{') != 1 or '/' in self.filename_tmpl:
            raise InputError(
                f'default_hooks.checkpoint.filename_tmpl is {self.filename_tmpl!r}. Give a file '
                "name with one {} for the update's number, such as iter_{}.pth."
            )

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """Note which local file was read, in case the run resumes from it."""
        file = getattr(checkpoint.get('state_dict'), '_metadata', {}).get('', {}).get('file')
        self._resumed_file = Path(file) if file else None

    def before_train(self, runner: Runner) -> None:
        """Prepare the work directory. The starting weights, which may be in it, are loaded."""
        folder = latest.get_checkpoint_folder(runner.work_dir, self.out_dir)
        best = run_on_main_process(lambda: self._take_over(runner, folder), runner.work_dir)
        for suffix, path in best.items():
            if path:
                runner.message_hub.update_info(f'best_ckpt{suffix}', path)
            else:  # The next validation then saves a new best checkpoint.
                runner.message_hub.pop_info(f'best_ckpt{suffix}')
                runner.message_hub.pop_info(f'best_score{suffix}')
        super().before_train(runner)
        self._saved_step = runner.iter
        if runner.iter:
            step = runner.epoch if self.by_epoch else runner.iter
            self.last_ckpt = self.file_backend.join_path(folder, self.filename_tmpl.format(step))
        if runner.rank == 0:
            remove_partials(folder, f'*{Path(self.filename_tmpl).suffix}')
            for name in ('*.py', latest.LAST, latest.BEST, *RUN_FILES):
                remove_partials(runner.work_dir, name)
            self._point_to_best(runner)

    def _find_resumed_best(self, runner: Runner) -> dict[str, Path | None]:
        """Find the resumed run's best checkpoints, by the suffix of their keys in the message hub.

        They are looked for beside the resumed file. Their stored paths lead to another run's files
        if the folder has been copied or moved.
        """
        found = {}
        for score in self.key_indicators if self.save_best else ():
            suffix = f'_{score}' if len(self.key_indicators) > 1 else ''
            name = Path(runner.message_hub.get_info(f'best_ckpt{suffix}') or '').name
            prefix = 'best_' if score == 'auto' else f'best_{score}_'.replace('/', '_')
            path = self._resumed_file and self._resumed_file.parent / name
            found[suffix] = path if path and name.startswith(prefix) and path.is_file() else None
        return found

    def _take_over(self, runner: Runner, checkpoint_dir: str) -> dict[str, str | None]:
        """Make the folder this run's alone, and return the new paths of its best checkpoints."""
        if '://' in checkpoint_dir:
            last = latest.read_pointer(Path(runner.work_dir), latest.LAST)
            if not runner.iter and last.startswith(checkpoint_dir):
                raise InputError(
                    f'An earlier run saved {last}, and files cannot be moved aside there. Add '
                    '--resume to continue it, or give another --work-dir.'
                )
            config_dump.dump_training_config(runner)
            return {}
        folder = WorkFolder(runner.work_dir, checkpoint_dir, self.filename_tmpl)
        folder.claim_checkpoint_dir()
        step = runner.epoch if self.by_epoch else runner.iter
        resumed = self._resumed_file if runner.iter else None
        best = self._find_resumed_best(runner)
        is_finished = runner.iter >= runner.max_iters
        if self.save_best and not is_finished and has_validation_changed(runner):
            best = dict.fromkeys(best)
        is_continued = resumed and folder.is_continued_by(resumed, step)
        if not is_continued:
            # The checkpoints that a resumed run builds on, and where it needs them.
            needed = {path: folder.checkpoint_dir / path.name for path in best.values() if path}
            if resumed:
                needed[resumed] = folder.checkpoint_dir / self.filename_tmpl.format(step)
            _set_earlier_run_aside(runner, folder, needed)
            if resumed:
                latest.write_pointer(folder.work_dir, latest.LAST, needed[resumed])
        if not (is_continued and is_finished):  # Then the config has trained nothing.
            config_dump.dump_training_config(runner)
        return {key: str(folder.checkpoint_dir / p.name) if p else None for key, p in best.items()}

    def _list_best_paths(self) -> list[str | None]:
        by_score = getattr(self, 'best_ckpt_path_dict', None)
        return list(by_score.values()) if by_score else [getattr(self, 'best_ckpt_path', None)]

    def _point_to_best(self, runner: Runner) -> None:
        best = self._list_best_paths()[0]
        if self.prefer_best and best and runner.val_loop is not None:
            latest.write_pointer(Path(runner.work_dir), latest.BEST, best)
        elif (pointer := Path(runner.work_dir, latest.BEST)).exists():
            pointer.unlink()
            runner.logger.warning('The work directory now stands for its latest checkpoint.')

    def save_now(self, runner: Runner) -> None:
        """Save between two updates, unless the current update has been saved already."""
        if self._saved_step != runner.iter:
            runner.logger.info(f'Saving checkpoint at {runner.iter} iterations')
            meta = dict(epoch=runner.epoch, iter=runner.iter)
            self._save_checkpoint_with_step(runner, runner.iter, meta)

    def save_again(self, runner: Runner) -> None:
        """Rewrite the current update's checkpoint, if it has one, after its metadata changed."""
        if self._saved_step == (runner.epoch if self.by_epoch else runner.iter):
            meta = dict(epoch=runner.epoch, iter=runner.iter)
            self._save_checkpoint_with_step(runner, self._saved_step, meta)

    @contextmanager
    def _defer_removals(self) -> Iterator[None]:
        """Delay removals until the block succeeds. MMEngine removes old files before it saves."""
        obsolete: list[str] = []
        with mock.patch.object(self.file_backend, 'remove', obsolete.append):
            yield
        for path in obsolete:
            is_ours = Path(path).parent == Path(self.out_dir)
            if is_ours and path not in [self.last_ckpt, *self._list_best_paths()]:
                self.file_backend.remove(path)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict) -> None:
        scores = self.key_indicators if self.save_best else ()
        if unknown := [score for score in scores if score not in ['auto', *metrics]]:
            runner.logger.warning(
                f'No best checkpoint is kept, because validation has no score {unknown[0]!r}. Set '
                f'default_hooks.checkpoint.save_best to one of {", ".join(metrics)}.'
            )
            return
        with self._defer_removals():
            super()._save_best_checkpoint(runner, metrics)
            if runner.rank == 0:
                self._point_to_best(runner)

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
                    latest.record_slurm_job(runner.work_dir)
        except InputError as error:
            failure = [str(error)]
        except OSError as error:
            failure = [f'Saving in {self.out_dir} failed ({error}). Make room, then use --resume.']
        broadcast_object_list(failure)
        if failure[0]:
            raise InputError(failure[0])
        self._saved_step = step
