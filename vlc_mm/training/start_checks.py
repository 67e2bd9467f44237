"""Checks that `train` and `evaluate` make before the first iteration, to spare a wasted run."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from vlc_mm.checkpoints import metadata
from vlc_mm.checkpoints.loading import checkpoint_receiver, load_report_of, require_trained
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError
from vlc_mm.evaluation.submissions import SubmissionMetric
from vlc_mm.models import VLCEncoder, VLCTask
from vlc_mm.training.output_checks import check_loop_outputs

_MIN_CONTRASTIVE_BATCH = 16


def _require_validation_labels(runner: Runner) -> None:
    for metric in runner.val_evaluator.metrics:
        if isinstance(metric, SubmissionMetric) and metric.needs_labels:
            record = runner.val_dataloader.dataset.get_data_info(0)
            if not metric.is_labelled(record):
                raise InputError(
                    f'The validation sample of {record.get("img_path")} has no label. Give '
                    'val_dataloader a labelled split, or use --no-validate.'
                )


def _warn_of_excess_workers(runner: Runner, *loops: Any) -> None:
    workers = max(getattr(loop.dataloader, 'num_workers', 0) for loop in loops if loop is not None)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count()
    if cores and workers > cores:
        runner.logger.warning(
            f'A loader has {workers} workers for {cores} CPU core(s), which can slow the run. '
            'Lower its num_workers, or ask for more cores.'
        )


class StartChecksHook(Hook):
    """Refuses a run that cannot succeed, and warns of settings that are probably mistakes.

    Attributes:
        started: Whether the setup is over, so that an error is no longer blamed on the config.
    """

    priority = 'HIGHEST'

    def __init__(self) -> None:
        self.started = False
        self._size_checked = False
        self._checkpoint_shapes: dict[str, Any] = {}

    @contextmanager
    def explain_setup_errors(self, config_file: str | None) -> Iterator[None]:
        """Turn an error during the setup of a run into an `InputError` that names the config.

        For a mistyped key or value, MMEngine raises whatever its constructors happen to raise.
        """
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
        """Note the shapes of the weights, and check that a checkpoint to resume from allows it."""
        if 'state_dict' not in checkpoint:  # Other hooks, such as EMA's, expect it.
            weights = copy.copy(checkpoint)
            checkpoint.clear()
            checkpoint['state_dict'] = weights
        state, source = checkpoint['state_dict'], runner.cfg.get('load_from')
        self._checkpoint_shapes = {
            str(name).removeprefix('module.'): getattr(value, 'shape', None)
            for name, value in state.items()
        }
        if not runner.cfg.get('resume'):
            return
        if not {'optimizer', 'message_hub'} <= set(checkpoint):
            raise InputError(
                f'{source} holds weights but no training state to resume. '
                f'Start from it with --cfg-options load_from={source}'
            )
        packed = state.get(metadata.KEY, state.get(f'backbone.{metadata.KEY}'))
        receiver = checkpoint_receiver(unwrap_model(runner.model))
        if receiver is not None and packed is not None:
            metadata.require_task(receiver, metadata.unpack(packed, source)['task'], source)

    def before_train(self, runner: Runner) -> None:
        """Require labels for validation, and warn of settings under which a part cannot learn."""
        if runner.val_loop is not None:
            _require_validation_labels(runner)
            check_loop_outputs(runner, runner.val_loop)
        self.started = True
        _warn_of_excess_workers(runner, runner.train_loop, runner.val_loop)
        model = unwrap_model(runner.model)
        paramwise = runner.cfg.optim_wrapper.get('paramwise_cfg') or {}
        has_decay = paramwise.get('layer_decay_rate', 1) < 1
        has_new_words = 'backbone.text_embed.words' in getattr(load_report_of(model), 'new', ())
        if has_decay and has_new_words and isinstance(model.backbone, VLCEncoder):
            runner.logger.warning(
                'The text embeddings are untrained, and layer decay will all but freeze them. '
                'Give a pretrained VLC with --cfg-options load_from=CHECKPOINT, or use '
                'the optim_wrapper of vlc_base_grounding_from_mae.py.'
            )
        batch = getattr(runner.train_loop, 'batch_size', _MIN_CONTRASTIVE_BATCH) * runner.world_size
        heads = ('contrastive_head', 'stem_contrastive_head')
        if any(getattr(model, head, None) for head in heads) and batch < _MIN_CONTRASTIVE_BATCH:
            runner.logger.warning(
                f'The contrastive head compares only {batch} images at once, and will learn '
                'little. Raise train_dataloader.batch_size, or use more ranks.'
            )

    def before_test(self, runner: Runner) -> None:
        """Refuse to test untrained weights, and warn if they were trained at another image size."""
        self.started = True
        _warn_of_excess_workers(runner, runner.test_loop)
        model = unwrap_model(runner.model)
        if (report := load_report_of(model)) is None:
            return
        head = {name: p.shape for name, p in model.named_parameters() if name.startswith('head.')}
        unloaded = [name for name in head if self._checkpoint_shapes.get(name) != head[name]]
        require_trained(model, unloaded)
        if isinstance(model, VLCTask):
            model.require_can_predict()
        if report.other_image_size:
            runner.logger.warning(
                f'{report.source} was trained at another image size, which changes its scores. '
                'Give that size with --cfg-options image_size=SIZE.'
            )

    def _before_iter(self, runner: Runner, *, data_batch: Any, **_: Any) -> None:
        """Warn if the images of the first batch are not of the backbone's size."""
        if self._size_checked or not isinstance(task := unwrap_model(runner.model), VLCTask):
            return
        self._size_checked = True
        if 'features' in data_batch:
            return  # The feature cache checked the size when it was filled.
        image = data_batch['inputs'][0]
        size = (image[0] if isinstance(image, list | tuple) else image).shape[-2:]
        if not task.backbone.takes_padding and task.backbone.grid_of(size) != task.backbone.grid:
            runner.logger.warning(
                f'The pipeline gives images of {size[0]} x {size[1]}, which is not '
                'model.backbone.img_size. --cfg-options image_size=SIZE sets both.'
            )
