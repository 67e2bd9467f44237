"""Counts and lists the images that training went on without."""

import math
from pathlib import Path

from mmengine.dist import all_gather_object
from mmengine.runner import Runner

from vlc_mm.engine.state import LoopState
from vlc_mm.errors import InputError

# A share of fewer draws says little.
_LEAST_DRAWS = 1000
# A disk that drops out late in a run must not hide behind the draws before.
_RECENT_DRAWS = 20_000


class SkippedImages:
    """Keeps `skipped_images.tsv` in the work folder: each image once, with its reason."""

    def __init__(self, runner: Runner, state: LoopState, max_share: float) -> None:
        self.runner, self.state, self.max_share = runner, state, max_share
        self.file = Path(runner.work_dir, 'skipped_images.tsv')
        self.excess: InputError | None = None
        self._listed: set[str] = set()
        if runner.rank == 0 and self.file.exists():
            if runner.iter:
                self._read_whole_lines()
            else:
                self.file.unlink()

    def _read_whole_lines(self) -> None:
        with self.file.open('rb+') as file:
            content = file.read()
            file.truncate(content.rfind(b'\n') + 1)
        lines = content.decode(errors='replace').split('\n')[:-1]
        self._listed = {line.partition('\t')[0] for line in lines}

    def record(self, own: list[tuple[str, str]], any_rank_skipped: bool) -> None:
        """Every rank must call this, with what it skipped in one update. It sets `excess`."""
        parts = all_gather_object(own) if any_rank_skipped else []
        skipped, state = [entry for part in parts for entry in part], self.state
        fading = math.exp(-state.global_batch_size / _RECENT_DRAWS)
        state.skipped_images += len(skipped)
        state.recent_skips = state.recent_skips * fading + len(skipped)
        state.recent_draws = state.recent_draws * fading + len(skipped) + state.global_batch_size
        self.excess = self._judge()
        if skipped and self.runner.rank == 0:
            self._list({path: why for path, why in skipped if path not in self._listed})

    def _list(self, new: dict[str, str]) -> None:
        if new and not self._listed:
            path, reason = next(iter(new.items()))
            self.runner.logger.warning(f'Skipping {path}, which {reason}. {self.file} lists all.')
        self._listed.update(new)
        with self.file.open('a', encoding='utf-8', errors='replace') as file:
            file.writelines(f'{path}\t{" ".join(why.split())}\n' for path, why in new.items())

    def _judge(self) -> InputError | None:
        state = self.state
        if state.recent_skips <= self.max_share * max(state.recent_draws, _LEAST_DRAWS):
            return None
        share = state.recent_skips / state.recent_draws
        state.recent_skips = state.recent_draws = 0.0  # Mended data gets a fresh start.
        return InputError(
            f'{share:.0%} of the recent draws met an unreadable image, which is above '
            f'train_cfg.max_skipped_images={self.max_share}. {self.file} lists them. Mend the '
            'data, or raise that share, then continue with --resume.'
        )

    def summarise(self) -> None:
        if self._listed:
            self.runner.logger.warning(
                f'{len(self._listed)} unreadable image(s) were skipped, in '
                f'{self.state.skipped_images} draw(s). {self.file} lists them.'
            )
