"""What does late fusion cost in accuracy? The tiny model with all, half and a quarter fused.

Run `vlc-mm quickstart` first, for its scenes. Every run starts from random weights, because a
pretrained model would favour the depth that it was pretrained with. The same command resumes.
"""

import argparse
from pathlib import Path
from statistics import fmean

from scene_runs import config_of, scores_of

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


def run(quickstart: Path, depth: int, seed: int) -> dict[str, float]:
    """The scores of both tasks."""
    scores: dict[str, float] = {}
    for task, updates in UPDATES.items():
        options = {'load_from': None, 'model.backbone.fusion_depth': depth, **OPTIONS[task]}
        folder = quickstart / 'fusion_depth' / f'{task}_{depth}_{seed}'
        scores |= scores_of(config_of(task, quickstart, **options), folder, updates, seed)
    return scores


def mean_and_range(values: list[float]) -> str:
    """One cell of the table."""
    return f'{fmean(values):.3f} ({min(values):.3f} to {max(values):.3f})'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('quickstart', type=Path, nargs='?', default='work_dirs/quickstart')
    parser.add_argument('--seeds', type=int, default=3)
    args = parser.parse_args()
    print(f'| fusion_depth | {" | ".join(SCORES)} |')
    for depth in FUSION_DEPTHS:
        runs = [run(args.quickstart, depth, seed) for seed in range(args.seeds)]
        cells = [mean_and_range([scores[name] for scores in runs]) for name in SCORES]
        print(f'| {depth} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
