"""Metrics of benchmarks that may keep their labels to themselves."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.logging import print_log

from vlc_mm.errors import InputError
from vlc_mm.evaluation.base import GatheredMetric
from vlc_mm.files import atomic_write


def _require_writable(file: Path) -> None:
    folder = next(parent for parent in file.absolute().parents if parent.exists())
    if file.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f'The submission {file} cannot be written. Name a file in another place.')


class SubmissionMetric(GatheredMetric):
    """Scores labelled samples, and writes the file that the benchmark's server takes.

    Args:
        submission: That file. Our commands put a relative one in the work folder.
    """

    prediction_key: str
    label_keys: tuple[str, ...]

    def __init__(self, submission: str | None = None, prefix: str | None = None) -> None:
        super().__init__(prefix)
        self.submission = submission and os.path.expanduser(submission)
        self.needs_labels = not submission
        if self.submission:
            _require_writable(Path(self.submission))

    def is_labelled(self, sample: dict) -> bool:
        return any(key in sample for key in self.label_keys)

    def keep(self, sample: dict) -> dict:
        """What `score` and `submit` read, as plain data."""
        raise NotImplementedError

    def score(self, results: list[dict]) -> dict[str, float]:
        raise NotImplementedError

    def submit(self, results: list[dict]) -> str:
        raise NotImplementedError

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if self.prediction_key not in sample:
                raise InputError(
                    f'{type(self).__name__} needs a {self.prediction_key}, which this model does '
                    "not give. Use the metric of the model's task."
                )
            if self.needs_labels and not self.is_labelled(sample):
                raise InputError(
                    f'The sample of {sample.get("img_path")} has no label, so there is nothing to '
                    'score. Choose a labelled split, or write the file for its server with '
                    '--cfg-options test_evaluator.submission=FILE'
                )
            self.results.append({**self.keep(sample), 'labelled': self.is_labelled(sample)})

    def compute_metrics(self, results: list) -> dict[str, float]:
        if self.submission:
            with atomic_write(self.submission) as file:
                file.write(self.submit(results).encode())
            where = Path(self.submission).absolute()
            print_log(f'Wrote {len(results)} predictions to {where}.', logger='current')
        labelled = [result for result in results if result['labelled']]
        if len(labelled) < len(results):
            print_log(
                f'{len(results) - len(labelled)} of {len(results)} samples have no label, and are '
                "not scored here. For a test split, send the submission to the benchmark's server.",
                logger='current',
            )
        return self.score(labelled) if labelled else {}
