"""Notices that a resumed run has other training or validation annotations than it had."""

import json
import os
from typing import Any

from mmengine.dist import master_only
from mmengine.runner import Runner

from vlc_mm.engine.digests import compute_digest

_DATA_DIGEST_KEY, _VAL_DIGEST_KEY = 'vlc_mm_data_digest', 'vlc_mm_val_digest'
_MAX_FULLY_HASHED, _NUM_SAMPLED = 50_000, 2000


def _to_list_or_none(value: Any) -> list | None:
    """Keep an array's values. Another object's `repr` may differ from run to run."""
    return value.tolist() if hasattr(value, 'tolist') else None


def _describe_record(record: dict) -> str:
    """Return a sample's annotations as text, without the folders, which change when data moves."""
    fields = {key: value for key, value in record.items() if key not in ('img_stored', 'where')}
    for key in [key for key in fields if key.endswith('_path') and fields[key]]:
        paths = fields[key] if isinstance(fields[key], list | tuple) else [fields[key]]
        fields[key] = [os.path.basename(str(path)) for path in paths]
    return json.dumps(fields, skipkeys=True, default=_to_list_or_none)


def _digest_annotations(dataset: Any) -> str:
    """Hash a data set's annotations. Of a large one, only evenly spaced samples are read."""
    if not hasattr(dataset, 'get_data_info'):
        return ''
    stride = 1 if len(dataset) <= _MAX_FULLY_HASHED else len(dataset) // _NUM_SAMPLED
    records = map(dataset.get_data_info, range(0, len(dataset), stride))
    return compute_digest(*map(_describe_record, records))


def _has_changed(runner: Runner, key: str, dataset: Any) -> bool:
    """Store the data set's hash in the message hub, and return whether another one was there."""
    digest = _digest_annotations(dataset)
    previous = runner.message_hub.get_info(key, digest)
    runner.message_hub.update_info(key, digest)
    return previous != digest


def has_validation_changed(runner: Runner) -> bool:
    """Return whether a resumed run validates on other samples than before, and warn if so."""
    if runner.val_loop is None:
        return False
    if changed := _has_changed(runner, _VAL_DIGEST_KEY, runner.val_dataloader.dataset):
        runner.logger.warning(
            'The validation set has changed, so its scores cannot be compared with the earlier '
            'ones. The best checkpoint so far stays on the disk, and a new one is chosen.'
        )
    return changed


@master_only
def check_data_digest(runner: Runner, dataset: Any, same_size: bool) -> None:
    """Store a hash of the training annotations, and warn if a resumed run's was different.

    Args:
        runner: The run, whose checkpoints will hold the hash.
        dataset: The training set.
        same_size: Whether it has as many samples as before. If not, the loop warns of that.
    """
    if _has_changed(runner, _DATA_DIGEST_KEY, dataset) and same_size:
        runner.logger.warning(
            'The training annotations are not those that this run has used so far, though there '
            'are as many. It continues on the new ones, and will differ from an uninterrupted run.'
        )
