"""Measure what the fast pretraining recipe costs in accuracy, when both recipes get the same time.

Run `vlc-mm quickstart` first, for its scenes. Both real recipes start from MAE, so the tiny model
first learns masked image modelling alone. Each recipe then pretrains it, and it is fine-tuned for
grounding and for retrieval. At each of those stages, the fast recipe makes as many updates as fit
in the time that the paper's takes. Run the same command again to resume.
"""

import json
from pathlib import Path
from statistics import median

import torch
from common import (
    SMALL_GALLERY,
    format_mean_and_range,
    load_scene_config,
    parse_scene_arguments,
    train_and_test,
)
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from mmpretrain.registry import MODELS
from speed_cases.measuring import Candidate, time_interleaved

MAE_UPDATES = 3000
MAE_OPTIONS = {
    'model.mlm_head': None,
    'model.itm_head': None,
    'train_cfg.global_batch_size': 32,
    'auto_scale_lr.base_batch_size': 32,
}
PAPER_UPDATES = {'pretrain': 2000, 'grounding': 1000, 'retrieval': 800}
SCORES = ('box_accuracy', 'text_recall_1', 'image_recall_1')
# Like vlc_base_pretrain_fast.py, the fast recipe fuses a quarter of the blocks.
FUSION_DEPTHS = {'paper': 4, 'fast': 1}
PRETRAINING: dict[str, dict] = {
    'paper': {'model.shared_pass': False},
    'fast': {'model.shared_pass': True, 'model.mim_head.decode_ratio': 0.25},
}


def load_stage(quickstart: Path, recipe: str, stage: str) -> Config:
    """Load the tiny config of one stage of a recipe."""
    options = {'pretrain': PRETRAINING[recipe], 'retrieval': SMALL_GALLERY}.get(stage, {})
    options = {**options, 'model.backbone.fusion_depth': FUSION_DEPTHS[recipe]}
    return load_scene_config(stage, quickstart, **options)


def train_mae(quickstart: Path, folder: Path, seed: int) -> Path:
    """Train the weights that both recipes start from, unless that is done, and return `folder`."""
    config = load_scene_config('pretrain', quickstart, **MAE_OPTIONS)
    train_and_test(config, folder, MAE_UPDATES, seed)
    return folder


def make_update(config: Config) -> Candidate:
    """Return one update of a config's model, with the loading of its batch."""
    model = MODELS.build(config.model)
    wrapper = build_optim_wrapper(model, config.optim_wrapper)
    loader = dict(config.train_dataloader, batch_size=config.train_cfg.global_batch_size)
    batches = iter(Runner.build_dataloader({**loader, 'collate_fn': {'type': 'default_collate'}}))
    return Candidate(lambda _: model.train_step(next(batches), wrapper))


def measure_speed_up(quickstart: Path, stage: str) -> float:
    """Return how many updates of the fast recipe take as long as one of the paper's."""
    paper, fast = (make_update(load_stage(quickstart, name, stage)) for name in FUSION_DEPTHS)
    time_interleaved([paper, fast], 100, torch.device('cpu'))
    return median(a / b for a, b in zip(paper.seconds, fast.seconds, strict=True))


def main() -> None:
    """Print a Markdown table with a row for each recipe."""
    args = parse_scene_arguments(__doc__)
    init_default_scope('mmpretrain')
    root = args.quickstart / 'fast_recipe'
    if not (file := root / 'speed_ups.json').exists():
        measured = {stage: measure_speed_up(args.quickstart, stage) for stage in PAPER_UPDATES}
        root.mkdir(exist_ok=True)
        file.write_text(json.dumps(measured))
    speed_ups = json.loads(file.read_text())
    fast_updates = {stage: round(n * speed_ups[stage]) for stage, n in PAPER_UPDATES.items()}
    print(f'| recipe | updates | {" | ".join(SCORES)} |')
    for recipe, updates in dict(paper=PAPER_UPDATES, fast=fast_updates).items():
        runs = []
        for seed in range(args.seeds):
            folder, scores = root / f'{recipe}_{seed}', dict[str, float]()
            mae = train_mae(args.quickstart, root / f'mae_{seed}', seed)
            for stage, count in updates.items():
                config = load_stage(args.quickstart, recipe, stage)
                config.load_from = str(mae if stage == 'pretrain' else folder / 'pretrain')
                scores |= train_and_test(config, folder / stage, count, seed)
            runs.append(scores)
        cells = [format_mean_and_range([scores[name] for scores in runs]) for name in SCORES]
        print(f'| {recipe} | {[*updates.values()]} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
