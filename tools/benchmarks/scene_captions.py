"""Measure whether self-retrieval makes captions more discriminative, on generated scenes.

Six captioners are judged by one retriever, which is trained on other scenes from another seed. The
VLC variant starts from the quick start's pretraining, so run `vlc-mm quickstart` first. Run the
same command again to resume.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from common import disable_validation, format_mean_and_range
from mmengine.config import Config
from mmpretrain.registry import DATASETS

from vlc_mm.apis import evaluate, load_config, load_model
from vlc_mm.captioning.vocabulary import split_caption
from vlc_mm.datasets.scenes import write_captioned_scenes
from vlc_mm.evaluation import SelfRetrievalMetric
from vlc_mm.training.stages import list_stage_files, train_stages

COUNTS = dict(train=2000, val=200, test=500, unlabelled=4000)
COLUMNS = ('CIDEr', 'uniqueness', 'novelty', 'recall_1', 'recall_5', 'recall_10')
LABELLED_ONLY = {'train_dataloader.dataset.unlabelled': None}
VARIANTS: dict[str, dict] = {
    'CIDEr alone': {**LABELLED_ONLY, 'model.reward.alpha': 0.0},
    '+ self-retrieval': LABELLED_ONLY,
    '+ unlabelled images': {},
    'The same with alpha 5': {'model.reward.alpha': 5.0},
}


def load_stages(last_stage: str, data: Path, seed: int, **options: Any) -> list[Config]:
    """Load the configs of all the stages up to and including `last_stage`."""
    options.update({'data_root': str(data), 'randomness.seed': seed, 'log_level': 'WARNING'})
    configs = [load_config(file, options) for file in list_stage_files(f'vlc_mm::{last_stage}')]
    for config in configs:
        disable_validation(config)
    return configs


def prepare_scenes(folder: Path, counts: dict[str, int], seed: int) -> Path:
    """Write captioned scenes to `folder`, unless that has been done, and return the folder."""
    if not (folder / 'drawn').exists():
        write_captioned_scenes(folder, counts, seed)
        (folder / 'drawn').touch()
    return folder


class Judge:
    """An independent retriever, which scores how well a caption picks out its own test image.

    Args:
        root: The work directory, under which the retriever is trained.
        data: The folder of the scenes that the captioners are tested on.
    """

    def __init__(self, root: Path, data: Path) -> None:
        judge_data = prepare_scenes(root / 'judge/data', dict(train=COUNTS['train']), seed=100)
        last_stage = 'self_retrieval/tiny_scenes_2_retrieval_whole.py'
        self.model = load_model(
            train_stages(load_stages(last_stage, judge_data, 100), root / 'judge')
        )
        gallery = DATASETS.build(load_stages(last_stage, data, 0)[-1].test_dataloader.dataset)
        images = self.model.data_preprocessor({'inputs': [item['inputs'] for item in gallery]})
        with torch.no_grad():
            self.images = self.model.encode_images(images['images'])[1]

    def evaluate(self, config: Config, checkpoint: str) -> dict[str, float]:
        """Test a captioner, and return its scores together with the judge's recalls."""
        out = Path(checkpoint).with_name('captions.json')
        config.work_dir = str(out.parent)
        scores = evaluate(config, checkpoint, str(out))
        captions = [split_caption(row['pred_caption']) for row in json.loads(out.read_text())]
        with torch.no_grad():
            pairs = zip(self.images, self.model.embed_captions(captions)[:, None], strict=True)
        metric = SelfRetrievalMetric()
        metric.process(None, [dict(image_embedding=i, caption_embedding=c) for i, c in pairs])
        return scores | metric.evaluate(len(captions))


def run_seed(root: Path, data: Path, seed: int, judge: Judge, pretrained: str) -> dict[str, dict]:
    """Train every variant from one seed, and return each one's scores by its name."""
    folder = root / f'seed_{seed}'
    last_stage = 'self_retrieval/tiny_scenes_4_reinforce.py'
    *earlier, _ = load_stages(last_stage, data, seed)
    start = train_stages(earlier, folder)
    rows = {'MLE': judge.evaluate(earlier[-1], start)}
    for number, (name, options) in enumerate(VARIANTS.items()):
        config = load_stages(last_stage, data, seed, load_from=start, **options)[-1]
        rows[name] = judge.evaluate(config, train_stages([config], folder / f'variant_{number}'))
    tuning = load_stages(
        'self_retrieval/tiny_scenes_vlc_1_retrieval.py', data, seed, load_from=pretrained
    )
    weights = {'model.retriever.pretrained': train_stages(tuning, folder / 'vlc')}
    configs = load_stages('self_retrieval/tiny_scenes_vlc_reinforce.py', data, seed, **weights)
    rows['VLC as both parts'] = judge.evaluate(configs[-1], train_stages(configs, folder / 'vlc'))
    return rows


def main() -> int:
    """Print the table, and return 1 unless self-retrieval beat CIDEr alone for every seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--work-dir', type=Path, default='work_dirs/caption_scenes')
    parser.add_argument('--pretrained', default='work_dirs/quickstart/pretrain.pth')
    parser.add_argument('--seeds', type=int, nargs='+', default=[0, 1, 2])
    args = parser.parse_args()
    data = prepare_scenes(args.work_dir / 'data', COUNTS, seed=0)
    judge = Judge(args.work_dir, data)
    runs = [run_seed(args.work_dir, data, seed, judge, args.pretrained) for seed in args.seeds]
    print(f'| | {" | ".join(COLUMNS)} |')
    for name in runs[0]:
        columns = ([run[name][column] for run in runs] for column in COLUMNS)
        cells = [format_mean_and_range(values) for values in columns]
        print(f'| {name} | {" | ".join(cells)} |')
    improved = all(
        run['+ self-retrieval'][column] > run['CIDEr alone'][column]
        for run in runs
        for column in ('uniqueness', 'recall_1')
    )
    return 0 if improved else 1


if __name__ == '__main__':
    sys.exit(main())
