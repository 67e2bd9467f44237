"""Measure whether one shared pass pretrains as well as two passes, for the same FLOPs.

Run `vlc-mm quickstart` first, for its scenes. Each variant pretrains the tiny model, which is then
fine-tuned for grounding and retrieval. The fine-tuning is brief, because a long one would hide the
difference between the starting points. Run the same command again to resume.
"""

from statistics import fmean

from common import load_scene_config, parse_scene_arguments, train_and_test
from mmengine.config import Config
from mmengine.dataset import default_collate
from mmengine.registry import init_default_scope
from mmpretrain.registry import DATASETS, MODELS

from vlc_mm.engine.throughput import count_training_flops

TUNING_UPDATES = {'grounding': 1000, 'retrieval': 800}
SCORES = ('itm_accuracy', 'box_accuracy', 'mask_miou', 'text_recall_1', 'image_recall_1')


def count_update_flops(config: Config, batches: int = 20) -> float:
    """Return the FLOPs of one training update, averaged over `batches` batches."""
    model, data = MODELS.build(config.model), DATASETS.build(config.val_dataloader.dataset)
    size = config.train_cfg.global_batch_size
    rows = ([data[start * size + row] for row in range(size)] for start in range(batches))
    return fmean(count_training_flops(model, default_collate(batch)) for batch in rows)


def main() -> None:
    """Print each variant's mean scores, and those of each seed."""
    args = parse_scene_arguments(__doc__)
    init_default_scope('mmpretrain')
    root = args.quickstart
    variants = {'two passes': False, 'shared': True}
    configs = {
        variant: load_scene_config('pretrain', root, **{'model.shared_pass': variants[variant]})
        for variant in variants
    }
    flops = {variant: count_update_flops(config) for variant, config in configs.items()}
    budget = flops['shared'] * configs['shared'].train_cfg.max_iters
    updates = {variant: round(budget / flops[variant]) for variant in variants}
    runs: dict[str, list[dict]] = {variant: [] for variant in variants}
    for seed in range(args.seeds):
        for variant, config in configs.items():
            folder = root / 'shared_pass' / f'{variant.split()[0]}_{seed}'
            scores = train_and_test(config.copy(), folder / 'pretrain', updates[variant], seed)
            for task, tuning_updates in TUNING_UPDATES.items():
                tuning = load_scene_config(task, root, load_from=str(folder / 'pretrain'))
                scores |= train_and_test(tuning, folder / task, tuning_updates, seed)
            runs[variant].append(scores)
    for variant, variant_runs in runs.items():
        print(f'{variant}, {updates[variant]} updates')
        for name in SCORES:
            values = [scores[name] for scores in variant_runs]
            each_seed = ', '.join(f'{value:.3f}' for value in values)
            print(f'  {name:<15} {fmean(values):.3f}  ({each_seed})')


if __name__ == '__main__':
    main()
