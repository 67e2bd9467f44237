"""Helpers that the benchmarks in this folder share, for training and for printing tables."""

import argparse
import json
from pathlib import Path
from statistics import fmean

from mmengine.config import Config

from vlc_mm.apis import evaluate, load_config, train

# The options that test retrieval on the validation scenes, with one caption each.
SMALL_GALLERY = {
    'test_dataloader.dataset.ann_file': 'annotations/captions_val.json',
    'test_dataloader.dataset.texts_per_image': 1,
}


def parse_scene_arguments(description: str | None) -> argparse.Namespace:
    """Parse the command line into `quickstart`, the quick start's folder, and `seeds`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument('quickstart', type=Path, nargs='?', default='work_dirs/quickstart')
    parser.add_argument('--seeds', type=int, default=3)
    return parser.parse_args()


def load_scene_config(task: str, quickstart: Path, **options: object) -> Config:
    """Load the tiny config of `task`, set to read the scenes in the quick start's folder."""
    options.update(data_root=str(quickstart / 'data'), log_level='WARNING')
    return load_config(f'vlc_mm::vlc/vlc_tiny_{task}_scenes.py', options)


def disable_validation(config: Config) -> None:
    """Remove validation from `config`, in place."""
    config.val_cfg = config.val_dataloader = config.val_evaluator = None


def train_and_test(config: Config, folder: Path, updates: int, seed: int) -> dict[str, float]:
    """Train in `folder`, test, and return the scores. A second call resumes or reuses the run."""
    if not (file := folder / 'scores.json').exists():
        config.work_dir, config.randomness.seed = str(folder), seed
        config.train_cfg.max_iters = updates
        disable_validation(config)
        train(config, 'auto')
        file.write_text(json.dumps(evaluate(config, str(folder))))
    return json.loads(file.read_text())


def format_mean_and_range(values: list[float]) -> str:
    """Format one score of several seeds as a table's cell: '0.500 (0.400 to 0.600)'."""
    return f'{fmean(values):.3f} ({min(values):.3f} to {max(values):.3f})'
