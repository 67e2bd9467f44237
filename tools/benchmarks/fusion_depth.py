"""Measure what late fusion costs in accuracy, with 4, 2 and 1 of the tiny model's 4 blocks fused.

Run `vlc-mm quickstart` first, for its scenes. Every run starts from random weights, because a
pretrained model would favour the depth that it was pretrained with. Run it again to resume.
"""

from pathlib import Path

from common import (
    SMALL_GALLERY,
    format_mean_and_range,
    load_scene_config,
    parse_scene_arguments,
    train_and_test,
)

FUSION_DEPTHS = (4, 2, 1)
UPDATES = {'grounding': 2000, 'retrieval': 1000}
OPTIONS: dict[str, dict] = {'grounding': {}, 'retrieval': SMALL_GALLERY}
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
    args = parse_scene_arguments(__doc__)
    print(f'| fusion_depth | {" | ".join(SCORES)} |')
    for depth in FUSION_DEPTHS:
        runs = [score_depth(args.quickstart, depth, seed) for seed in range(args.seeds)]
        cells = [format_mean_and_range([scores[name] for scores in runs]) for name in SCORES]
        print(f'| {depth} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    main()
