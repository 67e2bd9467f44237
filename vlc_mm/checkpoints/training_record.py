"""The record of how a checkpoint was trained, which `vlc-mm info` and the model card show.

A converted file stores the record under the `training` key of its metadata. For a training
checkpoint, the record is collected from these sources:

- The run's config gives the name and split of each annotation file.
- A checkpoint that was saved as the best so far contains its own validation scores. Other
  checkpoints are saved before they are validated, so their scores are read from the log in the work
  directory.
- The starting weights are the checkpoints named by `load_from`, `init_cfg` and `pretrained`, plus
  the weights that those checkpoints started from. For example, a grounding model lists both its
  pretraining checkpoint and the MAE weights that pretraining started from.

Each set of starting weights has a license:

| Weights | License |
|---|---|
| MAE | CC BY-NC 4.0, as in Meta's repository, although the Hugging Face copy says Apache-2.0 |
| SigLIP-Base, ViT-Base, BERT-Base, and timm's ResNet-18 and ResNet-50 | Apache-2.0 |
| Others | The `license` in their own model card, or `unknown` |

Local copies of MAE-Base, SigLIP-Base and ViT-Base are recognized by their weights.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from vlc_mm.checkpoints import origins
from vlc_mm.checkpoints.checkpoint import Checkpoint, from_content
from vlc_mm.checkpoints.io import can_read_checkpoint, file_of, read_checkpoint
from vlc_mm.checkpoints.origins import Origin
from vlc_mm.checkpoints.saved_config import read_sections
from vlc_mm.config_tree import nested_dicts
from vlc_mm.errors import InputError, require_format_version

FORMAT_VERSION = 1
# The message hub's entry for the fields that only the run itself knows.
HUB_KEY = 'vlc_mm_training'
_SECTIONS = ('model', 'load_from', 'resume', 'train_dataloader', 'val_dataloader', 'default_hooks')
# What reading a record raises if its fields are not of the expected kinds.
DAMAGE_ERRORS = (KeyError, TypeError, AttributeError)
_NOT_SCORES = ('step', 'time', 'data_time', 'memory')
_SELECTORS = ('split', 'splits', 'val_ratio', 'hold_out', 'indices')


class TrainingRecord(TypedDict, total=False):
    """The keys of a training record. Any key may be absent, and file names have no directories.

    Attributes:
        format_version: The version of this format, which is 1.
        starting_weights: All the weights that the run started from, earliest first. The list is
            empty for random initialization, and None if the weights are not known.
        training_data: A one-line description of each training dataset.
        validation_data: A one-line description of each validation dataset.
        training_samples: The total number of training samples.
        validation_samples: The total number of validation samples.
        updates: The number of iterations completed when the checkpoint was saved.
        batch_size: The global batch size.
        scores: The validation scores of these weights, or an empty dict if there are none.
        ema: Whether the weights are an exponential moving average.
        lora: The backbone's `lora` setting, if it had one.
    """

    format_version: int
    starting_weights: list[Origin] | None
    training_data: list[str]
    validation_data: list[str]
    training_samples: int | None
    validation_samples: int | None
    updates: int | None
    batch_size: int | None
    scores: dict[str, float]
    ema: bool
    lora: dict | None


def _describe_datasets(loader: Any) -> list[str]:
    """Name each data set of a loader's config by its file, its class and its choice of rows."""
    lines = []
    for dataset in nested_dicts(loader):
        if 'pipeline' not in dataset:
            continue
        details = [str(dataset.get('type')).rpartition('.')[2]]
        for key in _SELECTORS:
            if value := dataset.get(key):
                is_long = isinstance(value, list) and len(value) > 10
                details.append(f'{len(value)} {key}' if is_long else f'{key}={value}')
        place = dataset.get('ann_file') or dataset.get('data_root')
        paths = place if isinstance(place, list) else filter(None, [place])
        lines.append(
            f'{", ".join(map(origins.strip_folders, paths))} ({", ".join(details)})'.strip()
        )
    return lines


def _keep_scores(values: dict) -> dict[str, float]:
    numbers = {k: float(v) for k, v in values.items() if isinstance(v, int | float)}
    return {k: v for k, v in numbers.items() if k not in _NOT_SCORES and math.isfinite(v)}


def _iter_logged_rows(folder: Path, experiment_name: str) -> Iterator[dict]:
    """Yield the logged scalars of the run `experiment_name`, then of those that resumed it."""
    started = re.search(r'\d{8}_\d{6}$', experiment_name)
    if not started or not (folder / started[0]).is_dir():
        return  # The file has left its work directory, so any logs beside it are another run's.
    for log in sorted(folder.glob('[0-9]*_[0-9]*/vis_data/scalars.json')):
        if log.parents[1].name >= started[0]:
            with suppress(OSError, ValueError):  # A killed run may leave half a line.
                yield from map(json.loads, log.read_text().splitlines())


def _find_scores(content: dict, config: dict, file: Path) -> dict[str, float]:
    """Return the scores of the validation that ran on this checkpoint's weights, if one did."""
    hub, meta = content.get('message_hub') or {}, content['meta']
    if hub.get('runtime_info', {}).get('loop_stage') == 'val':  # As for a best checkpoint.
        logged = {k: v for k, v in hub.get('log_scalars', {}).items() if k.startswith('val/')}
        return _keep_scores({k.removeprefix('val/'): v.current() for k, v in logged.items()})
    # Other checkpoints are saved before their validation, so they hold an earlier one's scores.
    logger = (config.get('default_hooks') or {}).get('logger') or {}
    if logger.get('log_metric_by_epoch', True):
        return {}
    for row in _iter_logged_rows(file.parent, str(meta.get('experiment_name'))):
        if row.get('step') == meta.get('iter') and 'iter' not in row:  # Training rows have 'iter'.
            return _keep_scores(row)
    return {}


def _from_training_state(content: dict, checkpoint: Checkpoint) -> TrainingRecord:
    config = read_sections(content['meta']['cfg'], *_SECTIONS)
    info = (content.get('message_hub') or {}).get('runtime_info', {})
    loop = info.get('vlc_mm_loop') or {}
    # Without the run's own entry, only the config tells. A resumed run's has lost the start.
    named = [origins.origin_from_name(source) for source in origins.list_sources(config)]
    record = TrainingRecord(
        format_version=FORMAT_VERSION,
        starting_weights=None if config.get('resume') or 'model' not in config else named,
        training_data=_describe_datasets(config.get('train_dataloader')),
        training_samples=loop.get('dataset_size'),
        validation_data=_describe_datasets(config.get('val_dataloader')),
        updates=content['meta'].get('iter'),
        batch_size=loop.get('global_batch_size'),
        scores=_find_scores(content, config, file_of(content)),
        ema='ema_state_dict' in content,
        lora=(checkpoint.metadata.get('model', {}).get('backbone') or {}).get('lora'),
    )
    record.update(info.get(HUB_KEY, {}))
    return record


def read_training_record(content: dict, checkpoint: Checkpoint) -> TrainingRecord:
    """Gather the record of a checkpoint of any layout.

    Another project's weights count as their own starting weights, which keeps their licence.

    Args:
        content: The result of `read_checkpoint`.
        checkpoint: The result of `from_content` on that.
    """
    record: Any = checkpoint.metadata.get('training')
    meta = content.get('meta')
    if record is None and checkpoint.is_foreign:
        origin = origins.identify(checkpoint.source, file_of(content), checkpoint)
        record = TrainingRecord(format_version=FORMAT_VERSION, starting_weights=[origin])
    elif record is None and isinstance(meta, dict) and isinstance(meta.get('cfg'), str):
        record = _from_training_state(content, checkpoint)
    record = record or TrainingRecord(format_version=FORMAT_VERSION)
    what = f'The training record of {checkpoint.source}'
    require_format_version(what, record['format_version'], FORMAT_VERSION)
    return record


def _trace_source(source: str, is_resumed: bool) -> list[Origin] | None:
    if not can_read_checkpoint(source):
        return None if is_resumed else [origins.origin_from_name(source)]
    file = None
    try:
        content = read_checkpoint(source, lazily=True)
        file = file_of(content)
        checkpoint = from_content(content)
    except InputError:  # Parts such as a BERT or a ResNet have loaders of their own.
        return None if is_resumed else [origins.identify(source, file, None)]
    record = TrainingRecord()
    with suppress(InputError, *DAMAGE_ERRORS):  # The weights are usable, so the run goes on.
        record = read_training_record(content, checkpoint)
    earlier = record.get('starting_weights')
    if is_resumed or checkpoint.is_foreign:
        return earlier
    origin = origins.identify(source, file, checkpoint)
    return [*(earlier or ()), {**origin, 'data': record.get('training_data', [])}]


def trace_starting_weights(config: dict) -> list[Origin] | None:
    """Follow the weights that a run's config names back to their own starting weights.

    Returns:
        `TrainingRecord`'s `starting_weights`.
    """
    if config.get('resume') and config.get('load_from'):
        return _trace_source(str(config['load_from']), is_resumed=True)
    found: list[Origin] = []
    for source in origins.list_sources(config):
        found += [o for o in _trace_source(source, is_resumed=False) or () if o not in found]
    return found
