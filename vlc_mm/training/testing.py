"""Scores a checkpoint on a test set. `vlc-mm test` and `vlc_mm.apis` call this module."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process

from vlc_mm.engine.launcher import set_up_devices
from vlc_mm.engine.threads import limit_threads
from vlc_mm.errors import InputError
from vlc_mm.evaluation.dump import DumpPredictions, dump_atomically
from vlc_mm.evaluation.submissions import SubmissionMetric
from vlc_mm.files import record_reads
from vlc_mm.integration.dispatch import our_run
from vlc_mm.training.console import log_stray_messages
from vlc_mm.training.grounding_test_hook import GroundingTestHook
from vlc_mm.training.output_checks import check_loop_outputs, check_out_file
from vlc_mm.training.runner_setup import build_runner
from vlc_mm.training.settings import check_settings
from vlc_mm.training.start_checks import StartChecksHook

_OUT_SUFFIXES = ('.pkl', '.pickle', '.json', '.yaml', '.yml')
_TRAINING_SECTIONS = ('train_', 'val_', 'optim_wrapper', 'param_scheduler', 'auto_scale_lr')


def evaluate(
    config: Config, checkpoint: str, out: str | None = None, out_item: str = 'pred'
) -> dict[str, Any]:
    """Evaluate a checkpoint on the config's test set.

    The metrics do not depend on the number of ranks, apart from rounding.

    Args:
        config: A config from `load_config`. It is not modified.
        checkpoint: The weights to test: a file, a work directory, a URL or a model name.
        out: A pickle, JSON or YAML file to write. It must not be one of the test's input files.
        out_item: What to write to `out`: 'pred' for the predictions, or 'metrics'.

    Returns:
        The value of each metric, by name.
    """
    if out is not None and Path(out).suffix not in _OUT_SUFFIXES:
        raise InputError(f'Cannot write {out}. End its name with {" or ".join(_OUT_SUFFIXES)}.')
    config = deepcopy(config)
    check_settings(config, unused=_TRAINING_SECTIONS)
    # Before any run, this hook builds the training loop, which would read the training data.
    hooks = config.get('custom_hooks') or ()
    config.custom_hooks = [h for h in hooks if not str(h.get('type')).endswith('EarlyStoppingHook')]
    config.load_from = str(checkpoint)
    config.resume = False
    check_out_file(out, config)
    checks = StartChecksHook()
    with our_run(), checks.explain_setup_errors(config.filename):
        set_up_devices(config)
        with record_reads() as files_read:
            runner = build_runner(config, checks)
            with log_stray_messages(runner.logger):
                loop = runner.test_loop  # This builds the data set.
        check_loop_outputs(runner, loop, out, files_read)
        if out is not None and out_item == 'pred':
            for metric in loop.evaluator.metrics:
                if isinstance(metric, SubmissionMetric):
                    metric.needs_labels = False
            loop.evaluator.metrics.append(DumpPredictions(out))
        runner.register_hook(GroundingTestHook())
        with limit_threads(runner.model):
            metrics = runner.test()
    if out is not None and out_item == 'metrics' and is_main_process():
        dump_atomically(metrics, out)
    return metrics
