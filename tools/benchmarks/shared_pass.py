"""Does the shared pass pretrain as well as two passes, for the same arithmetic?

Run `vlc-mm quickstart` first, for its scenes. Each way pretrains the tiny model for equal counted
FLOPs, and is then tuned briefly for grounding and retrieval: a long tuning would hide its start.
The same command resumes.
"""

import argparse
from pathlib import Path
from statistics import fmean

from mmengine.config import Config
from mmengine.dataset import default_collate
from mmengine.registry import init_default_scope
from mmpretrain.registry import DATASETS, MODELS
from scene_runs import config_of, scores_of

from vlc_mm.engine.throughput import training_flops

TUNING = {'grounding': 1000, 'retrieval': 800}
SCORES = ('itm_accuracy', 'box_accuracy', 'mask_miou', 'text_recall_1', 'image_recall_1')


def flops_of_an_update(config: Config, batches: int = 20) -> float:
    model, data = MODELS.build(config.model), DATASETS.build(config.val_dataloader.dataset)
    size = config.train_cfg.global_batch_size
    rows = ([data[start * size + row] for row in range(size)] for start in range(batches))
    return fmean(training_flops(model, default_collate(batch)) for batch in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('quickstart', type=Path, nargs='?', default='work_dirs/quickstart')
    parser.add_argument('--seeds', type=int, default=3)
    args = parser.parse_args()
    init_default_scope('mmpretrain')
    root, ways = args.quickstart, {'two passes': False, 'shared': True}
    configs = {way: config_of('pretrain', root, **{'model.shared_pass': ways[way]}) for way in ways}
    flops = {way: flops_of_an_update(config) for way, config in configs.items()}
    budget = flops['shared'] * configs['shared'].train_cfg.max_iters
    updates = {way: round(budget / flops[way]) for way in ways}
    runs: dict[str, list[dict]] = {way: [] for way in ways}
    for seed in range(args.seeds):
        for way, config in configs.items():
            folder = root / 'shared_pass' / f'{way.split()[0]}_{seed}'
            scores = scores_of(config.copy(), folder / 'pretrain', updates[way], seed)
            for task, length in TUNING.items():
                tuning = config_of(task, root, load_from=str(folder / 'pretrain'))
                scores |= scores_of(tuning, folder / task, length, seed)
            runs[way].append(scores)
    for way, own in runs.items():
        print(f'{way}, {updates[way]} updates')
        for name in SCORES:
            values = [scores[name] for scores in own]
            print(
                f'  {name:<15} {fmean(values):.3f}  (' + ', '.join(f'{v:.3f}' for v in values) + ')'
            )


if __name__ == '__main__':
    main()
