"""Refuses, before a test or a validation runs, an output that would replace one of its inputs."""

import os
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner
from mmpretrain.engine import VisualizationHook

from vlc_mm.config_tree import nested_dicts
from vlc_mm.datasets.annotations.reading import expand_pattern
from vlc_mm.datasets.images import IMAGE_SUFFIXES
from vlc_mm.engine.config_dump import list_config_files
from vlc_mm.errors import InputError
from vlc_mm.evaluation.submissions import SubmissionMetric
from vlc_mm.files import check_output, check_picture_folder
from vlc_mm.training.configs import DATALOADER_KEYS
from vlc_mm.visualization import GroundingVisualizationHook

_SECTIONS = ('model', 'val_evaluator', 'test_evaluator', *DATALOADER_KEYS)
# What is read from a folder that holds a model or a tokenizer in Hugging Face's layout.
_MODEL_FILES = ('config.json', '*_config.json', 'tokenizer.json', 'vocab.txt', '*.safetensors')


def _list_named_paths(config: Config) -> Iterator[Path]:
    """Yield each path that a string in the model's, the data's or the metrics' settings may be."""
    for settings in nested_dicts([config.get(section) for section in _SECTIONS]):
        root = os.path.expanduser(settings.get('data_root') or '')
        for key, value in settings.items():
            if str(key).startswith(('submission', 'out')):
                continue
            for name in value if isinstance(value, list | tuple) else [value]:
                if name and isinstance(name, str | Path):
                    path = Path(root, os.path.expanduser(name))
                    yield from expand_pattern(path) if key == 'ann_file' else [path]


def _list_inputs(config: Config) -> Iterator[Path]:
    """Yield the config's file and bases, the checkpoint, and every file that the config names."""
    yield from list_config_files(config)
    paths = list(_list_named_paths(config))
    if source := config.get('load_from'):
        paths.append(weights := Path(source).expanduser())
        if weights.suffix in ('.safetensors', '.bin'):
            paths.append(weights.parent)
    for path in paths:
        yield path
        if os.path.isdir(path):
            yield from chain.from_iterable(map(path.glob, _MODEL_FILES))


def _list_images(dataset: Any) -> Iterator[str]:
    for index in range(len(dataset) if hasattr(dataset, 'get_data_info') else 0):
        paths = dataset.get_data_info(index).get('img_path') or []
        yield from paths if isinstance(paths, list | tuple) else [paths]


def check_out_file(out: str | None, config: Config) -> None:
    """Refuse a test's `out` if the config shows it to be an input, or it cannot be written."""
    if out is not None and '://' not in str(out):
        check_output(out, _list_inputs(config))


def check_loop_outputs(
    runner: Runner, loop: Any, out: str | None = None, files_read: Collection[str | Path] = ()
) -> None:
    """Check all that a test or a validation will write: `out`, submissions and pictures.

    Args:
        runner: The run.
        loop: Its test or validation loop.
        out: The file for the predictions or the scores, if any.
        files_read: The files that were read while the model and the data set were built.

    Raises:
        InputError: If an output is an input or another output, or cannot be written.
    """
    metrics = getattr(loop.evaluator, 'metrics', ())
    outputs = [out, *(m.submission for m in metrics if isinstance(m, SubmissionMetric))]
    dataset, seen = loop.dataloader.dataset, set()
    for output in (str(output) for output in outputs if output and '://' not in str(output)):
        images = _list_images(dataset) if output.lower().endswith(IMAGE_SUFFIXES) else ()
        check_output(output, chain(_list_inputs(runner.cfg), files_read, images))
        if (path := os.path.realpath(os.path.expanduser(output))) in seen:
            raise InputError(f'{output} is named for two outputs. Give each a file of its own.')
        seen.add(path)
    for hook in runner.hooks:
        draws = isinstance(hook, GroundingVisualizationHook | VisualizationHook) and hook.enable
        if draws and hook.out_dir and '://' not in str(hook.out_dir):
            check_picture_folder(hook.out_dir, _list_images(dataset))
