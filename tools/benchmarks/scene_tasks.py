"""Check that each task learns, by training its tiny config and testing on held-out scenes.

Run `vlc-mm quickstart` first. The exit status is 1 if a task closes less than half the gap between
a baseline that is blind to the image and a perfect score, or if the shortlist costs over a point.
"""

import argparse
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

from mmpretrain.registry import DATASETS

from vlc_mm.apis import evaluate, load_config, train

TASKS = {
    'retrieval': ('text_recall_1', 'image_recall_1'),
    'vqa': ('accuracy',),
    'nlvr': ('accuracy',),
    'generation': ('direct_accuracy',),
    'classification': ('accuracy/top1',),
}


def compute_blind_score(task: str, dataset: dict) -> float:
    """Return the best score that is possible without seeing the image.

    That is chance for retrieval. Otherwise each text gets its most common answer in the test set.
    """
    data = DATASETS.build(dataset)
    if task == 'retrieval':
        return 1 / len(data)
    labels: dict[str, Counter] = defaultdict(Counter)
    for record in map(data.get_data_info, range(len(data))):
        label = str(record.get('gt_answer', record.get('gt_label')))
        labels[record.get('question', record.get('text'))][label] += 1
    return sum(max(counts.values()) for counts in labels.values()) / len(data)


def read_fraction_scored(work_dir: Path) -> float:
    """Read from the latest log what fraction of all image-text pairs retrieval scored."""
    log = max(work_dir.glob('*/*.log')).read_text()
    [(scored, possible)] = re.findall(r'Scored (\d+) of (\d+) pairs', log)
    return int(scored) / int(possible)


def main() -> int:
    """Print each task's score beside its blind baseline, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('quickstart', type=Path, nargs='?', default='work_dirs/quickstart')
    parser.add_argument('--only', choices=TASKS, nargs='+', default=[*TASKS])
    parser.add_argument('--shortlist', type=int, default=32)
    args = parser.parse_args()
    root = args.quickstart
    rows, passed = [], True
    for task in args.only:
        options = dict(data_root=str(root / 'data'), load_from=str(root / 'pretrain.pth'))
        config = load_config(f'vlc_mm::vlc/vlc_tiny_{task}_scenes.py', options)
        config.work_dir = str(root / task)
        checkpoint = str(root / task / f'iter_{train(config, "auto").iter}.pth')
        scores = evaluate(config, checkpoint)
        blind = compute_blind_score(task, config.test_dataloader.dataset)
        for name in TASKS[task]:
            score = scores[name] / (100 if task == 'classification' else 1)
            closed = (score - blind) / (1 - blind)
            passed &= closed >= 0.5
            rows.append(f'{task} {name}: {score:.3f}, blind {blind:.3f}, gap closed {closed:.0%}')
        if task == 'retrieval':
            config.test_cfg.shortlist = args.shortlist
            shortlisted = evaluate(config, checkpoint)
            fraction = read_fraction_scored(root / task)
            for name in TASKS[task]:
                passed &= abs(shortlisted[name] - scores[name]) <= 0.01 and fraction <= 0.1
                rows.append(f'shortlist {name}: {shortlisted[name]:.3f}, {fraction:.1%} of pairs')
    print(*rows, sep='\n')
    return int(not passed)


if __name__ == '__main__':
    sys.exit(main())
