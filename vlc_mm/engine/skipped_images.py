"""Counts and lists the unreadable images that `UpdateTrainLoop` replaced with other samples."""

import math
from pathlib import Path

from mmengine.dist import all_gather_object
from mmengine.runner import Runner

from vlc_mm.engine.loop_state import LoopState
from vlc_mm.errors import InputError

# A fraction of fewer draws than this says little.
_MIN_DRAWS = 1000
# Older draws decay, so that a disk that fails late in a run is noticed.
_RECENT_DRAWS = 20_000


class SkippedImages:
    """Lists each unreadable image once, with the reason, in the run's `skipped_images.tsv`.

    Args:
        runner: The run. A resumed run continues the file, and a new one replaces it.
        state: Where the counts are kept, so that they are saved in checkpoints.
        max_fraction: The fraction of recent draws whose image may be unreadable.

    Attributes:
        limit_error: The error to raise, after saving, if the last update exceeded that fraction.
    """

    def __init__(self, runner: Runner, state: LoopState, max_fraction: float) -> None:
        self.runner, self.state, self.max_fraction = runner, state, max_fraction
        self.file = Path(runner.work_dir, 'skipped_images.tsv')
        self.limit_error: InputError | None = None
        self._listed: set[str] = set()
        if runner.rank == 0 and self.file.exists():
            if runner.iter:
                self._resume_file()
            else:
                self.file.unlink()

    def _resume_file(self) -> None:
        """Read the paths listed so far, and drop a last line that a kill cut short."""
        with self.file.open('rb+') as file:
            content = file.read()
            file.truncate(content.rfind(b'\n') + 1)
        lines = content.decode(errors='replace').split('\n')[:-1]
        self._listed = {line.partition('\t')[0] for line in lines}

    def record(self, local_skips: list[tuple[str, str]], any_rank_skipped: bool) -> None:
        """Record one update's skipped images, and set `limit_error`. Every rank must call this.

        Args:
            local_skips: The path and the reason of each image that this rank skipped.
            any_rank_skipped: Whether there is anything to gather from the ranks.
        """
        parts = all_gather_object(local_skips) if any_rank_skipped else []
        skipped = [entry for part in parts for entry in part]
        state = self.state
        decay = math.exp(-state.global_batch_size / _RECENT_DRAWS)
        state.skipped_images += len(skipped)
        state.recent_skips = state.recent_skips * decay + len(skipped)
        state.recent_draws = state.recent_draws * decay + len(skipped) + state.global_batch_size
        self.limit_error = self._check_limit()
        if skipped and self.runner.rank == 0:
            self._append({path: why for path, why in skipped if path not in self._listed})

    def _append(self, new: dict[str, str]) -> None:
        if new and not self._listed:
            path, reason = next(iter(new.items()))
            self.runner.logger.warning(f'Skipping {path}, which {reason}. {self.file} lists all.')
        self._listed.update(new)
        with self.file.open('a', encoding='utf-8', errors='replace') as file:
            file.writelines(f'{path}\t{" ".join(why.split())}\n' for path, why in new.items())

    def _check_limit(self) -> InputError | None:
        state = self.state
        if state.recent_skips <= self.max_fraction * max(state.recent_draws, _MIN_DRAWS):
            return None
        fraction = state.recent_skips / state.recent_draws
        state.recent_skips = state.recent_draws = 0.0  # Repaired data gets a fresh start.
        return InputError(
            f'{fraction:.0%} of the recent draws met an unreadable image, which is above '
            f'train_cfg.max_skipped_images={self.max_fraction}. {self.file} lists them. Fix the '
            'data, or raise that limit, then continue with --resume.'
        )

    def summarise(self) -> None:
        """Log how many images were skipped in the run, if any."""
        if self._listed:
            self.runner.logger.warning(
                f'{len(self._listed)} unreadable image(s) were skipped, in '
                f'{self.state.skipped_images} draw(s). {self.file} lists them.'
            )
