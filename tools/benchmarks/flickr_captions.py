"""Measure whether REINFORCE helps on real photos, by training the captioner on Flickr8k.

The folder holds train.csv, val.csv and the images that they name. Scores are on val.csv. Run the
same command again to resume.
"""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

from common import disable_validation
from mmengine.config import Config

from vlc_mm.apis import evaluate, load_config
from vlc_mm.training.stages import list_stage_files, train_stages

COLUMNS = ('CIDEr', 'Bleu_4', 'ROUGE_L', 'uniqueness', 'recall_1', 'recall_10')
# REINFORCE's baseline, its samples for each image, its epochs and its learning rate.
SCHEDULES = [('greedy', 2, 1, 2e-4), ('others', 5, 1, 2e-4), ('others', 5, 4, 5e-4)]
ALPHAS = (0.0, 1.0)


def load_stages(data: Path, **options: Any) -> list[Config]:
    """Load the small data set's four stages, shortened to suit 13 times as many photos."""
    options.update(data_root=str(data), image_size=192)
    files = list_stage_files('vlc_mm::self_retrieval/resnet18_small_4_reinforce.py')
    frozen, end_to_end, mle, reinforce = configs = [load_config(file, options) for file in files]
    for config in configs:
        disable_validation(config)
        for loader in (config.train_dataloader, config.test_dataloader):
            loader.update(num_workers=0)
            loader.dataset.update(data_prefix='', unlabelled=None)
    frozen.train_cfg.max_epochs = 4
    # The CNN stays as it is, so that one set of cached features serves every stage.
    end_to_end.train_cfg.update(max_epochs=None, max_iters=1)
    end_to_end.optim_wrapper.optimizer.lr = 0.0
    for config in (mle, reinforce):
        config.model.decoder.centre_features = True
    mle.optim_wrapper.paramwise_cfg.custom_keys['decoder.values'].lr_mult = 0.3
    mle.train_cfg.update(global_batch_size=16, max_epochs=3)
    reinforce.model.reward.pool_size = reinforce.train_cfg.global_batch_size
    return configs


def test_and_format_row(name: str, config: Config, checkpoint: str) -> str:
    """Test a checkpoint, and return its scores as a row of a Markdown table."""
    config.work_dir = str(Path(checkpoint).parent)
    scores = evaluate(config, checkpoint, f'{config.work_dir}/predictions.json')
    return f'| {name} | {" | ".join(f"{scores[column]:.3f}" for column in COLUMNS)} |'


def main() -> None:
    """Train up to MLE once, then each variant of REINFORCE from there, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path)
    parser.add_argument('--work-dir', type=Path, default='work_dirs/flickr_captions')
    args = parser.parse_args()
    *earlier, _ = load_stages(args.data)
    start = train_stages(earlier, args.work_dir)
    rows = [test_and_format_row('MLE', earlier[-1], start)]
    for (baseline, samples, epochs, learning_rate), alpha in product(SCHEDULES, ALPHAS):
        config = load_stages(args.data, load_from=start)[-1]
        config.model.reward.update(baseline=baseline, samples=samples, alpha=alpha)
        config.train_cfg.max_epochs = epochs
        config.optim_wrapper.optimizer.lr = learning_rate
        config.default_hooks.captioning.feature_cache = '../../caption_features'
        name = f'{baseline}_{epochs}_epochs_alpha_{alpha:g}'
        rows.append(test_and_format_row(name, config, train_stages([config], args.work_dir / name)))
    print(f'| | {" | ".join(COLUMNS)} |', *rows, sep='\n')


if __name__ == '__main__':
    main()
