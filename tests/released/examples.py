"""Writes one small example of each stored format: `python examples.py FOLDER`, under a release.

The models are 8 wide and all but untrained. Every path in their configs is relative to FOLDER.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from unittest import mock

import torch
from PIL import Image

from vlc_mm import Predictor, apis
from vlc_mm.datasets.scenes import write_scenes
from vlc_mm.engine.pair_scoring import PairScorer

PHOTO, TEXT = 'data/train2014/COCO_train2014_000000000000.jpg', 'the red circle'
# The search index notices a photo whose date has changed, and archives round dates.
PHOTO_DATE = (1e9, 1e9)
_ARCH = dict(_delete_=True, width=8, depth=2, heads=2, mlp_width=8)
_NARROW = {'model.backbone.arch': _ARCH, 'image_size': 16}
_CONFIGS = {
    'pretrain': ('vlc/vlc_tiny_pretrain_scenes', {**_NARROW, 'model.mim_head.width': 4}),
    'grounding': ('vlc/vlc_tiny_grounding_scenes', _NARROW | {'image_size': 32}),
    'retrieval': ('vlc/vlc_tiny_retrieval_scenes', _NARROW),
    'captioner': (
        'self_retrieval/tiny_scenes_1_retrieval_frozen',
        {
            'model.image_encoder': dict(num_stages=1, strides=[1], dilations=[1]),
            'model.image_encoder.base_channels': 4,
            'model.image_encoder.stem_channels': 4,
            'model.retriever': dict(width=4, word_width=4),
            'model.decoder.width': 4,
            'train_dataloader.dataset.ann_file': 'annotations/captions_train.json',
            'train_dataloader.dataset.data_prefix': 'train2014',
            'default_hooks.captioning.rare_count': 0,
            'default_hooks.captioning.feature_cache': '../features',
        },
    ),
}


def _write_config(name):
    file, options = _CONFIGS[name]
    options = {**deepcopy(options), 'data_root': 'data', 'load_from': None, 'work_dir': name}
    config = apis.load_config(f'vlc_mm::{file}.py', options)
    config.train_cfg.update(max_epochs=None, max_iters=4, global_batch_size=4)
    config.default_hooks.checkpoint.interval = 2
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    config.test_dataloader.batch_size = 1
    config.dump(f'{name}.py')
    return apis.load_config(f'{name}.py')


def outputs():
    """What the stored checkpoints compute, as plain numbers."""
    found = Predictor('grounding.ckpt').ground(PHOTO, TEXT)
    results = dict(box=found.box, affinity=found.affinity.ravel().tolist())
    results['mask_area'] = [int(found.mask.sum())]
    for name in ('pretrain', 'retrieval'):
        matches = Predictor(f'{name}.ckpt').search('data/train2014', TEXT, 9, index='search.sqlite')
        results[name] = [match.score for match in sorted(matches, key=lambda m: m.image)]
    return results


def checksums(checkpoint):
    """Each weight's sum."""
    return [float(p.detach().sum()) for p in apis.load_model(checkpoint).parameters()]


def _interrupt_retrieval(config):
    def two_rows(scorer, index, batch, row=PairScorer.row):
        if index == 2:
            raise KeyboardInterrupt
        return row(scorer, index, batch)

    with mock.patch.object(PairScorer, 'row', two_rows), suppress(KeyboardInterrupt):
        apis.evaluate(config, 'retrieval.ckpt')


def main(folder):
    Path(folder).mkdir()
    os.chdir(folder)
    os.environ['VLC_MM_CACHE'] = 'cache'
    torch.set_num_threads(1)
    write_scenes('data', dict(train=4, testA=4))
    for photo in Path('data/train2014').iterdir():
        Image.open(photo).save(photo, quality=60, optimize=True)
        os.utime(photo, PHOTO_DATE)
    expected, configs = {}, {name: _write_config(name) for name in _CONFIGS}
    for name, config in configs.items():
        apis.train(config)
        os.rename(f'{name}/iter_2.pth', f'{name}.ckpt')
        expected[f'{name}_resumed'] = checksums(f'{name}/iter_4.pth')
    expected['recalls'] = apis.evaluate(configs['retrieval'], 'retrieval.ckpt')
    _interrupt_retrieval(configs['retrieval'])
    apis.export_onnx('grounding.ckpt', 'grounding.onnx')
    Path('expected.json').write_text(json.dumps(expected | outputs()) + '\n')
    [progress] = Path('retrieval').glob('*.progress')
    progress.rename(progress.name)
    max(Path('cache').glob('*.index'), key=os.path.getmtime).rename('test_captions.index')
    for scratch in ('cache', *_CONFIGS):
        shutil.rmtree(scratch)
    for labels in Path('data/annotations').iterdir():
        if not labels.name.startswith('captions'):
            labels.unlink()


if __name__ == '__main__':
    main(sys.argv[1])
