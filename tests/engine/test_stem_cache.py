"""The cache of frozen stems gives the run that computing them every time gives."""

import re
from pathlib import Path

import pytest
import torch

from tests.manual import block
from tests.runs import NO_VALIDATION, SGD, Job, weights
from tests.support import ROOT, small_siglip, write_lines
from vlc_mm import Predictor, apis

pytestmark = pytest.mark.slow

TEXTS = ['the left cat', 'red dog', 'first mat']  # The last cannot be mirrored.


@pytest.fixture
def recipe(desk, scenes):
    """Makes a short run of either recipe, on five photos."""
    rows = [
        dict(image=f'photos/{photo}.jpg', text=text, bbox=[1 + photo, 2, 9 + 5 * row, 20])
        for photo in range(1, 6)
        for row, text in enumerate(TEXTS[: photo % 3 + 1] if photo < 5 else TEXTS[2:])
    ]
    write_lines(desk / 'train.jsonl', rows)
    write_lines(desk / 'val.jsonl', rows[1:6])

    def config(name, backbone='siglip', **options):
        settings = {'data_root': '.', 'image_size': 32, 'work_dir': name}
        settings.update({f'{s}_dataloader.num_workers': 0 for s in ('train', 'val', 'test')})
        settings.update({'test_dataloader.batch_size': 2, 'optim_wrapper.optimizer': dict(SGD)})
        settings['train_cfg'] = dict(max_epochs=None, max_iters=4, global_batch_size=6)
        settings['optim_wrapper.dtype'] = 'float32'
        settings['default_hooks.stem_cache.folder'] = '../features'
        if backbone == 'siglip':
            Path('siglip').exists() or small_siglip(desk / 'siglip')
            settings['model.init_cfg.checkpoint'] = 'siglip'
            settings['model.backbone'] = dict(fusion_width=8, mlp_width=8, detail_layers=[2])
        else:
            tiny = dict(arch='tiny', patch_size=8, vocab_size=32, pretrained_words=None)
            late = dict(type='VLCEncoder', img_size=32, frozen_stages=2, fusion_depth=2)
            narrow = dict(image_layers=[3], fusion_width=8, mlp_width=8)
            settings['model.backbone'] = tiny | (narrow if backbone == 'vit' else late)
            settings['model.backbone']['_delete_'] = backbone == 'mae'
            settings.update({'model.init_cfg': None, 'model.tokenizer': str(scenes / 'vocab.txt')})
        file = 'vlc_siglip_grounding.py' if backbone == 'siglip' else 'vlc_base_grounding_fast.py'
        loaded = apis.load_config(ROOT / 'configs/vlc' / file, settings)
        loaded.merge_from_dict(options)
        return loaded

    return config


def learned(name):
    return {k: v for k, v in weights(Path(name), 4).items() if v.is_floating_point()}


def test_data_sets_of_the_same_photos_share_their_features(recipe, stems):
    for name, folder in (('cached', 'features'), ('plain', None)):
        config = recipe(name, **{'default_hooks.stem_cache.folder': folder}, **NO_VALIDATION)
        whole = config.train_dataloader.dataset
        parts = [dict(whole, ann_file='val.jsonl'), whole]
        config.train_dataloader.dataset = dict(type='ConcatDataset', datasets=parts)
        apis.train(config)
        if folder:
            assert stems['image_stem'] == 5 + 4
    torch.testing.assert_close(learned('cached'), learned('plain'), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    'backbone', ['siglip', 'mae', pytest.param('vit', marks=pytest.mark.extended)]
)
def test_a_cached_run_equals_a_plain_one_and_computes_each_stem_once(recipe, stems, backbone):
    apis.train(recipe('cached', backbone))
    # Five photos, four of them flipped too, and three for validation.
    assert stems['image_stem'] == 5 + 4 + 3
    if backbone == 'siglip':
        assert stems['text_stem'] == 4 + 3
    apis.train(recipe('again', backbone))
    assert stems['image_stem'] == 12
    apis.evaluate(recipe('cached', backbone), 'cached')
    assert stems['image_stem'] == 12 + 3
    apis.train(recipe('plain', backbone, **{'default_hooks.stem_cache.folder': None}))
    apis.train(recipe('unflipped', backbone, **{'train_dataloader.dataset.pipeline.1.prob': 0}))
    torch.testing.assert_close(learned('cached'), learned('again'), atol=0, rtol=0)

    def distance(name):
        return max((learned(name)[k] - value).abs().max() for k, value in learned('cached').items())

    assert distance('plain') < 1e-4 < distance('unflipped') / 10


@pytest.mark.parametrize('backbone', ['siglip', 'vit'])
def test_a_test_at_another_size_than_the_training_is_warned_of(recipe, capfd, backbone):
    apis.train(recipe('run', backbone))
    for size, warned in ((32, False), (48, True)):
        apis.evaluate(recipe('run', backbone, **{'model.backbone.img_size': size}), 'run')
        assert ('trained at another image size' in capfd.readouterr().out) == warned


def test_vqa_trains_on_cached_features(desk, stems):
    small_siglip(desk / 'siglip')
    rows = [dict(image=f'photos/{n}.jpg', question='red cat', answer='ab'[n % 2]) for n in (1, 2)]
    for split in ('train', 'val'):
        write_lines(desk / f'{split}.jsonl', rows)
    Path('mine.py').write_text(block('docs/tasks.md', 'python', 'SigLIPEncoder'))
    settings = {'data_root': '.', 'image_size': 32, 'model.init_cfg.checkpoint': 'siglip'}
    settings.update({f'{split}_dataloader.num_workers': 0 for split in ('train', 'val')})
    settings['train_cfg'] = dict(max_epochs=None, max_iters=3, global_batch_size=2)
    apis.train(apis.load_config('mine.py', {**settings, 'work_dir': 'run'}))
    assert stems['image_stem'] == 2
    assert Predictor('run').ask('photos/1.jpg', 'red cat').answer in 'ab'


def test_none_turns_the_hook_off(recipe):
    apis.train(recipe('run', 'mae', **{'default_hooks.stem_cache': None}))
    assert Path('run/iter_4.pth').is_file() and not Path('features').exists()


def test_other_weights_or_photos_are_computed_again(recipe, stems):
    apis.train(recipe('run', 'mae'))
    apis.train(recipe('run', 'mae', **{'randomness.seed': 1}))
    assert stems['image_stem'] == 2 * 12
    Path('photos/5.jpg').write_bytes(Path('photos/4.jpg').read_bytes())
    apis.train(recipe('run', 'mae'))
    assert stems['image_stem'] == 2 * 12 + 5


def test_an_unreadable_photo_is_named_and_skipped(recipe, capfd):
    Path('photos/5.jpg').write_text('not a photo')
    apis.train(recipe('run', 'mae', **{'train_cfg.max_skipped_images': 1.0}))
    assert re.search(r'WARNING.*photos/5.jpg', capfd.readouterr().out)
    assert Path('run/iter_4.pth').is_file()


def test_what_keeps_features_from_being_cached_is_said(recipe, capfd):
    cropping = recipe('run', 'mae', **{'model.zoom': 2})
    cropping.train_dataloader.dataset.pipeline.insert(1, dict(type='CropAroundTargets'))
    apis.train(cropping)
    apis.train(recipe('run', 'mae', **{'model.backbone.frozen_stages': 1}))
    log = capfd.readouterr().out
    for reason in (
        'CropAroundTargets needs',
        'this VLCGrounding needs',
        'the stems are not frozen',
    ):
        assert f'because {reason}' in log
    assert not Path('features').exists()
    assert 'requires_grad' not in log


def test_two_ranks_fill_the_cache_and_train_as_one(recipe, desk):
    for name, ranks in (('two', 2), ('one', 1)):
        (desk / name).mkdir()
        recipe(name, 'mae').dump(desk / name / 'config.py')
        job = Job(
            'train', desk / name / 'config.py', ranks=ranks, variables=lambda _: {'PWD': desk}
        )
        assert ('1 shard(s) to compute' in job.ends_with(0)) == (ranks == 2)
    torch.testing.assert_close(learned('two'), learned('one'), atol=1e-5, rtol=0)
