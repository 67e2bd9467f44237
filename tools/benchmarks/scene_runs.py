"""Resumable runs of the tiny configs on the quick start's scenes, for the benchmarks beside it."""

import json
from pathlib import Path

from mmengine.config import Config

from vlc_mm.apis import evaluate, load_config, train


def config_of(task: str, quickstart: Path, **options: object) -> Config:
    """The tiny config of `task`, reading the scenes in the folder `quickstart`."""
    options.update(data_root=str(quickstart / 'data'), log_level='WARNING')
    return load_config(f'vlc_mm::vlc/vlc_tiny_{task}_scenes.py', options)


def scores_of(config: Config, folder: Path, updates: int, seed: int) -> dict[str, float]:
    """Train in `folder` and test, unless that has been done."""
    if not (file := folder / 'scores.json').exists():
        config.work_dir, config.randomness.seed = str(folder), seed
        config.train_cfg.max_iters = updates
        config.val_cfg = config.val_dataloader = config.val_evaluator = None
        train(config, 'auto')
        file.write_text(json.dumps(evaluate(config, str(folder))))
    return json.loads(file.read_text())
