"""Does REINFORCE help on real photos? The captioner's stages on Flickr8k, scored on its val photos.

The folder holds train.csv, val.csv and the images that they name. The same command resumes.
"""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

from mmengine.config import Config

from vlc_mm.apis import evaluate, load_config
from vlc_mm.training.stages import stage_files, train_stages

COLUMNS = ('CIDEr', 'Bleu_4', 'ROUGE_L', 'uniqueness', 'recall_1', 'recall_10')
# REINFORCE's baseline, its samples for each image, its epochs and its learning rate.
SCHEDULES = [('greedy', 2, 1, 2e-4), ('others', 5, 1, 2e-4), ('others', 5, 4, 5e-4)]
ALPHAS = (0.0, 1.0)


def stages(data: Path, **options: Any) -> list[Config]:
    """The small set's four stages, shortened for 13 times as many photos."""
    options.update(data_root=str(data), image_size=192)
    files = stage_files('vlc_mm::self_retrieval/resnet18_small_4_reinforce.py')
    frozen, whole, mle, reinforce = configs = [load_config(file, options) for file in files]
    for config in configs:
        config.val_cfg = config.val_dataloader = config.val_evaluator = None
        for loader in (config.train_dataloader, config.test_dataloader):
            loader.update(num_workers=0)
            loader.dataset.update(data_prefix='', unlabelled=None)
    frozen.train_cfg.max_epochs = 4
    # The CNN stays as it is, so that one set of cached features serves every stage.
    whole.train_cfg.update(max_epochs=None, max_iters=1)
    whole.optim_wrapper.optimizer.lr = 0.0
    for config in (mle, reinforce):
        config.model.decoder.centre_features = True
    mle.optim_wrapper.paramwise_cfg.custom_keys['decoder.values'].lr_mult = 0.3
    mle.train_cfg.update(global_batch_size=16, max_epochs=3)
    reinforce.model.reward.pool_size = reinforce.train_cfg.global_batch_size
    return configs


def row(name: str, config: Config, checkpoint: str) -> str:
    """One line of the table."""
    config.work_dir = str(Path(checkpoint).parent)
    scores = evaluate(config, checkpoint, f'{config.work_dir}/predictions.json')
    return f'| {name} | {" | ".join(f"{scores[column]:.3f}" for column in COLUMNS)} |'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path)
    parser.add_argument('--work-dir', type=Path, default='work_dirs/flickr_captions')
    args = parser.parse_args()
    *earlier, _ = stages(args.data)
    start = train_stages(earlier, args.work_dir)
    rows = [row('MLE', earlier[-1], start)]
    for (baseline, samples, epochs, learning_rate), alpha in product(SCHEDULES, ALPHAS):
        config = stages(args.data, load_from=start)[-1]
        config.model.reward.update(baseline=baseline, samples=samples, alpha=alpha)
        config.train_cfg.max_epochs = epochs
        config.optim_wrapper.optimizer.lr = learning_rate
        config.default_hooks.captioning.feature_cache = '../../caption_features'
        name = f'{baseline}_{epochs}_epochs_alpha_{alpha:g}'
        rows.append(row(name, config, train_stages([config], args.work_dir / name)))
    print(f'| | {" | ".join(COLUMNS)} |', *rows, sep='\n')


if __name__ == '__main__':
    main()
