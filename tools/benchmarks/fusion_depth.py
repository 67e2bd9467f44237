"""Measure what late fusion costs in accuracy, with 4, 2 and 1 of the tiny model's 4 blocks fused.

Run `vlc-mm quickstart` first, for its scenes. Every run starts from random weights, because a
pretrained model would favour the depth that it was pretrained with. Run it again to resume.
"""

import argparse
from pathlib import Path

from common import format_mean_and_range, load_scene_config, train_and_test

FUSION_DEPTHS = (4, 2, 1)
UPDATES = {'grounding': 2000, 'retrieval': 1000}
OPTIONS: dict[str, dict] = {
    'grounding': {},
    'retrieval': {
        'test_dataloader.dataset.ann_file': 'annotations/captions_val.json',
        'test_dataloader.dataset.texts_per_image': 1,
    },
}
SCORES = ('box_accuracy', 'text_recall_1', 'image_recall_1')


def score_depth(quickstart: Path, depth: int, seed: int) -> dict[str, float]:
    """Train and test grounding and retrieval at one fusion depth, and return all their scores."""
    scores: dict[str, float] = {}
    for task, updates in UPDATES.items():
        options = {'load_from': None, 'model.backbone.fusion_depth': depth, **OPTIONS[task]}
        folder = quickstart / 'fusion_depth' / f'{task}_{depth}_{seed}'
        scores |= train_and_test(
            load_scene_config(task, quickstart, **options), folder, updates, seed
        )
    return scores


def main() -> None:
    """Print a Markdown table with a row for each fusion depth."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('quickstart', type=Path, nargs='?', default='work_dirs/quickstart')
    parser.add_argument('--seeds', type=int, default=3)
    args = parser.parse_args()
    print(f'| fusion_depth | {" | ".join(SCORES)} |')
    for depth in FUSION_DEPTHS:
        runs = [score_depth(args.quickstart, depth, seed) for seed in range(args.seeds)]
        cells = [format_mean_and_range([scores[name] for scores in runs]) for name in SCORES]
        print(f'| {depth} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
