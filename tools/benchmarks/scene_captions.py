"""Does self-retrieval make captions more discriminative? Six captioners on generated scenes.

A retriever that is trained on other scenes, from another seed, judges them all. The VLC variant
starts from the quick start's pretraining, so run `vlc-mm quickstart` first. All of it resumes.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from mmengine.config import Config
from mmpretrain.registry import DATASETS

from vlc_mm.apis import evaluate, load_config, load_model
from vlc_mm.captioning.vocabulary import caption_words
from vlc_mm.datasets.scenes import write_captioned_scenes
from vlc_mm.evaluation import SelfRetrievalMetric
from vlc_mm.training.stages import stage_files, train_stages

COUNTS = dict(train=2000, val=200, test=500, unlabelled=4000)
COLUMNS = ('CIDEr', 'uniqueness', 'novelty', 'recall_1', 'recall_5', 'recall_10')
LABELLED_ONLY = {'train_dataloader.dataset.unlabelled': None}
VARIANTS: dict[str, dict] = {
    'CIDEr alone': {**LABELLED_ONLY, 'model.reward.alpha': 0.0},
    '+ self-retrieval': LABELLED_ONLY,
    '+ unlabelled images': {},
    'The same with alpha 5': {'model.reward.alpha': 5.0},
}


def stages(last: str, data: Path, seed: int, **options: Any) -> list[Config]:
    options.update({'data_root': str(data), 'randomness.seed': seed, 'log_level': 'WARNING'})
    configs = [load_config(file, options) for file in stage_files(f'vlc_mm::{last}')]
    for config in configs:
        config.val_cfg = config.val_dataloader = config.val_evaluator = None
    return configs


def drawn(folder: Path, counts: dict[str, int], seed: int) -> Path:
    if not (folder / 'drawn').exists():
        write_captioned_scenes(folder, counts, seed)
        (folder / 'drawn').touch()
    return folder


class Judge:
    def __init__(self, root: Path, data: Path) -> None:
        other = drawn(root / 'judge/data', dict(train=COUNTS['train']), seed=100)
        last = 'self_retrieval/tiny_scenes_2_retrieval_whole.py'
        self.model = load_model(train_stages(stages(last, other, 100), root / 'judge'))
        gallery = DATASETS.build(stages(last, data, 0)[-1].test_dataloader.dataset)
        images = self.model.data_preprocessor({'inputs': [item['inputs'] for item in gallery]})
        with torch.no_grad():
            self.images = self.model.encode_images(images['images'])[1]

    def scores(self, config: Config, checkpoint: str) -> dict[str, float]:
        out, metric = Path(checkpoint).with_name('captions.json'), SelfRetrievalMetric()
        config.work_dir = str(out.parent)
        scores = evaluate(config, checkpoint, str(out))
        captions = [caption_words(row['pred_caption']) for row in json.loads(out.read_text())]
        with torch.no_grad():
            pairs = zip(self.images, self.model.embed_captions(captions)[:, None], strict=True)
        metric.process(None, [dict(image_embedding=i, caption_embedding=c) for i, c in pairs])
        return scores | metric.evaluate(len(captions))


def one_seed(root: Path, data: Path, seed: int, judge: Judge, pretrained: str) -> dict[str, dict]:
    folder, last = root / f'seed_{seed}', 'self_retrieval/tiny_scenes_4_reinforce.py'
    *earlier, _ = stages(last, data, seed)
    start = train_stages(earlier, folder)
    rows = {'MLE': judge.scores(earlier[-1], start)}
    for number, (name, options) in enumerate(VARIANTS.items()):
        config = stages(last, data, seed, load_from=start, **options)[-1]
        rows[name] = judge.scores(config, train_stages([config], folder / f'variant_{number}'))
    tuning = stages(
        'self_retrieval/tiny_scenes_vlc_1_retrieval.py', data, seed, load_from=pretrained
    )
    weights = {'model.retriever.pretrained': train_stages(tuning, folder / 'vlc')}
    configs = stages('self_retrieval/tiny_scenes_vlc_reinforce.py', data, seed, **weights)
    rows['VLC as both parts'] = judge.scores(configs[-1], train_stages(configs, folder / 'vlc'))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--work-dir', type=Path, default='work_dirs/caption_scenes')
    parser.add_argument('--pretrained', default='work_dirs/quickstart/pretrain.pth')
    parser.add_argument('--seeds', type=int, nargs='+', default=[0, 1, 2])
    args = parser.parse_args()
    data = drawn(args.work_dir / 'data', COUNTS, seed=0)
    judge = Judge(args.work_dir, data)
    runs = [one_seed(args.work_dir, data, seed, judge, args.pretrained) for seed in args.seeds]
    print(f'| | {" | ".join(COLUMNS)} |')
    for name in runs[0]:
        columns = ([run[name][column] for run in runs] for column in COLUMNS)
        cells = (f'{fmean(own):.3f} ({min(own):.3f} to {max(own):.3f})' for own in columns)
        print(f'| {name} | {" | ".join(cells)} |')
    return int(
        not all(
            run['+ self-retrieval'][column] > run['CIDEr alone'][column]
            for run in runs
            for column in ('uniqueness', 'recall_1')
        )
    )


if __name__ == '__main__':
    sys.exit(main())
