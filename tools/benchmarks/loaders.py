"""Time one loader worker on each task's training pipeline, from a JPEG file to a collated batch.

Each shipped pipeline alternates with a plain one, which has MMPretrain's transforms and Pillow's
resize in place of our quick ones. The clock is the process's CPU time, so other programs matter
little.
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from mmengine.dataset import Compose, default_collate
from mmengine.registry import init_default_scope
from speed_cases.inputs import write_photos
from speed_cases.measuring import compute_quartiles

from vlc_mm.apis import load_config
from vlc_mm.config_tree import nested_dicts
from vlc_mm.engine.micro_batches import seed_cpu_generators

CONFIGS = (
    'vlc/vlc_base_pretrain',
    'vlc/vlc_base_pretrain_release',
    'vlc/vlc_base_grounding_refcoco',
    'vlc/vlc_base_retrieval_coco',
    'vlc/vlc_base_vqa',
    'vlc/vlc_base_nlvr2',
    'vlc/vlc_base_aokvqa',
    'vlc/vlc_base_imagenet',
    'self_retrieval/resnet101_coco_2_retrieval_whole',
)
_BATCH = 50


def _to_plain(step: dict) -> dict:
    plain = {key: value for key, value in step.items() if key not in ('quick', 'min_side')}
    if 'transforms' in step:
        plain['transforms'] = [_to_plain(inner) for inner in step['transforms']]
    return dict(plain, type=step['type'].removeprefix('Quick'))


def _make_record(config_name: str, files: list[str], index: int) -> dict:
    first, second = (files[number % len(files)] for number in (index, index + 1))
    record: dict = dict(img_path=[first, second] if 'nlvr2' in config_name else first, text='a dog')
    if 'grounding' in config_name:
        record['gt_bboxes'] = np.array([[60, 60, 120, 120]], dtype=np.float32)
    return record


def time_pipelines(config_name: str, files: list[str], rounds: int) -> np.ndarray:
    """Return the seconds `(rounds, 2)` of a sample in the plain and the shipped pipeline."""
    loader = load_config(f'vlc_mm::{config_name}.py').train_dataloader
    shipped = next(part['pipeline'] for part in nested_dicts(loader) if 'pipeline' in part)
    pipelines = Compose([_to_plain(step) for step in shipped]), Compose(shipped)
    seconds = np.empty((rounds, 2))
    for number in range(rounds):
        indices = range(number * _BATCH, (number + 1) * _BATCH)
        for side in (number % 2, 1 - number % 2):
            records = [_make_record(config_name, files, index) for index in indices]
            seed_cpu_generators(number)  # Both sides then draw the same crops and operations.
            start = time.process_time()
            default_collate([pipelines[side](record) for record in records])
            seconds[number, side] = (time.process_time() - start) / _BATCH
    return seconds


def main() -> None:
    """Print each pipeline's samples a second, and their ratio with its quartiles."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--photos', type=Path, help='a folder of JPEGs; by default, generated ones')
    parser.add_argument('--rounds', type=int, default=8, help=f'of {_BATCH} samples a side')
    parser.add_argument('--only', choices=CONFIGS, nargs='+', default=CONFIGS, metavar='CONFIG')
    args = parser.parse_args()
    init_default_scope('mmpretrain')
    # As in a loader's worker.
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    with tempfile.TemporaryDirectory() as scratch:
        if (folder := args.photos) is None:
            write_photos(folder := Path(scratch), 8)
        photos = (file for file in folder.rglob('*') if file.suffix.lower() in ('.jpg', '.jpeg'))
        if not (files := sorted(map(str, photos))):
            parser.error(f'{folder} holds no JPEG files. Give a folder of photos.')
        print('| Config | Plain | Shipped | Ratio (quartiles) |\n|---|---|---|---|')
        for name in args.only:
            seconds = time_pipelines(name, files, args.rounds)
            plain, shipped = 1 / np.median(seconds, axis=0)
            low, ratio, high = compute_quartiles(seconds[:, 0] / seconds[:, 1])
            cells = f'{plain:.0f} | {shipped:.0f} | {ratio:.2f} ({low:.2f} to {high:.2f})'
            print(f'| `{Path(name).name}.py` | {cells} |', flush=True)


if __name__ == '__main__':
    main()
