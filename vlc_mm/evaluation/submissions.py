"""The base class of metrics for benchmarks whose test labels are held by an evaluation server."""

import os
from pathlib import Path

from mmengine.logging import print_log

from vlc_mm.errors import InputError
from vlc_mm.evaluation.base import GatheredMetric
from vlc_mm.files import check_output, write_output


class SubmissionMetric(GatheredMetric):
    """Scores the samples that have labels, and writes a submission for an evaluation server.

    A subclass sets `prediction_key` and `label_keys`, and implements `keep`, `score` and
    `submit`. For example:

    ```python
    @METRICS.register_module()  # from mmpretrain.registry
    class ExactMatch(SubmissionMetric):
        prediction_key = 'pred_answer'
        label_keys = ('gt_answer',)

        def keep(self, sample):
            return {key: sample.get(key) for key in ('pred_answer', 'gt_answer')}

        def score(self, results):
            correct = [row['pred_answer'] in row['gt_answer'] for row in results]
            return {'exact_match': sum(correct) / len(correct)}

        def submit(self, results):
            return json.dumps([row['pred_answer'] for row in results])
    ```

    A config then selects it with `test_evaluator = dict(type='ExactMatch', submission='a.json')`.

    Args:
        submission: The file to write. The `vlc-mm` commands put a relative path in the work
            directory. If None, nothing is written.
        prefix: If given, each score is reported as `prefix/name`.

    Attributes:
        prediction_key: The field that the model must have set on every sample.
        label_keys: A sample counts as labeled if it has any of these fields.
        needs_labels: Whether a sample without a label is an error. This is True unless the
            predictions are written to a file.
    """

    prediction_key: str
    label_keys: tuple[str, ...]

    def __init__(self, submission: str | None = None, prefix: str | None = None) -> None:
        super().__init__(prefix)
        self.submission = submission and os.path.expanduser(submission)
        self.needs_labels = not submission
        if self.submission:
            try:
                check_output(self.submission)
            except InputError as error:
                raise InputError(f'The submission {error}') from error

    def is_labelled(self, sample: dict) -> bool:
        """Return whether the sample has a label to be scored against."""
        return any(key in sample for key in self.label_keys)

    def keep(self, sample: dict) -> dict:
        """Return the fields of one sample that `score` and `submit` need, as plain data.

        Args:
            sample: The fields of a `DataSample` that the model returned. It has
                `prediction_key`, but may have no label.
        """
        raise NotImplementedError

    def score(self, results: list[dict]) -> dict[str, float]:
        """Compute the scores, as a dict from name to value.

        Args:
            results: What `keep` returned for the labeled samples, of which there is at least one.
        """
        raise NotImplementedError

    def submit(self, results: list[dict]) -> str:
        """Return the text of the submission file. This is called only if `submission` is set.

        Args:
            results: What `keep` returned for every sample, in the dataset's order.
        """
        raise NotImplementedError

    def process_sample(self, sample: dict) -> dict:
        """Check that the sample has a prediction and any label it needs, then call `keep`."""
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
        return {**self.keep(sample), 'labelled': self.is_labelled(sample)}

    def compute_metrics(self, results: list) -> dict[str, float]:
        """Write the submission if there is one, and score the labeled samples."""
        if self.submission:
            path = Path(self.submission).absolute()
            write_output(path, self.submit(results))
            print_log(f'Wrote {len(results)} predictions to {path}.', logger='current')
        labelled = [result for result in results if result['labelled']]
        if len(labelled) < len(results):
            print_log(
                f'{len(results) - len(labelled)} of {len(results)} samples have no label, and are '
                "not scored here. For a test split, send the submission to the benchmark's server.",
                logger='current',
            )
        return self.score(labelled) if labelled else {}
