"""Runs with LoRA, EMA and early stopping, from their start to their hand-over."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from safetensors.torch import load_file

import vlc_mm
from tests.export.test_model_folder import small_mae
from tests.manual import blocks
from tests.runs import Job, assert_identical, logged, weights, write_config
from tests.shelf import CONFIGS
from tests.support import GROUNDING, ROOT, assert_near
from vlc_mm import InputError, apis
from vlc_mm.datasets.scenes import write_scenes
from vlc_mm.export.summary import describe

pytestmark = pytest.mark.slow
EMA = dict(type='EMAHook', momentum=0.25)
MISMATCH = re.compile('match exactly|only in part|random values')


def configure(task, scenes, folder, updates=4, **options):
    settings = {
        'data_root': str(scenes),
        'work_dir': str(folder),
        'load_from': 'pretrain.pth',
        'train_cfg': dict(max_iters=updates, global_batch_size=4, val_interval=2),
        'default_hooks.checkpoint': dict(interval=1, max_keep_ckpts=9),
        'log_level': 'INFO',
    }
    config = apis.load_config(CONFIGS.get(task, task), settings)
    config.merge_from_dict({key.replace('__', '.'): value for key, value in options.items()})
    return config


def assert_base_is_unchanged(start, trained, but=()):
    trained = {key.replace('.original_layer', ''): value for key, value in trained.items()}
    keys = [key for key in start if key.startswith('backbone.') and not key.startswith(but)]
    assert_identical({key: trained[key] for key in keys}, {key: start[key] for key in keys})


def test_from_a_checkpoint_to_a_merged_folder(desk, scenes, command):
    lora = dict(rank=4, targets=['qkv', 'fc1'], drop_rate=0.1)
    options = dict(model__backbone__lora=lora, model__backbone__with_cp=True)
    config = configure('vqa', scenes, 'run', **options)
    model = apis.train(config).model
    assert_base_is_unchanged(torch.load('pretrain.pth')['state_dict'], weights(Path('run'), 4))
    before, after = weights(Path('run'), 2), weights(Path('run'), 4)
    changed = {key for key in after if not torch.equal(before[key], after[key])}
    assert changed == {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert 'vqa_head.layers.3.weight' in changed

    apis.train(configure('vqa', scenes, 'resumed', **options), 'run/iter_2.pth')
    assert_identical(weights(Path('resumed'), 4), after)
    Path('pretrain.pth').unlink()
    command('convert run merged')
    state = load_file('merged/model.safetensors')
    assert not any('lora' in key for key in state) and describe('merged')['lora'] == lora
    images, ids = torch.randn(2, 3, 48, 48), torch.tensor([[2, 7, 3], [2, 9, 3]])
    for source in ('run', 'merged'):
        states = vlc_mm.load_model(source).encode(images, ids).text
        assert_near(states, model.eval().encode(images, ids).text)
    assert apis.evaluate(config, 'run') == apis.evaluate(config, 'merged')
    assert apis.evaluate(config, 'run') == apis.evaluate(configure('vqa', scenes, 'plain'), 'run')
    command('ask run photos/1.jpg "the large circle" --precision bfloat16')


def test_from_mae_the_words_learn_too(desk, scenes):
    start = dict(_delete_=True, type='Pretrained', checkpoint=str(small_mae(desk / 'mae')))
    options = dict(load_from=None, model__init_cfg=start, model__backbone__lora={})
    apis.train(configure('grounding', scenes, 'run', 3, **options))
    mae = vlc_mm.checkpoints.load_checkpoint('mae').state_dict
    trained = weights(Path('run'), 3)
    assert_base_is_unchanged({k: v for k, v in mae.items() if 'transformer' in k}, trained)
    words = 'backbone.text_embed.words'
    assert not torch.equal(trained[words], weights(Path('run'), 2)[words])
    apis.train(configure('grounding', scenes, 'resumed', 3, **options), 'run/iter_2.pth')
    assert_identical(weights(Path('resumed'), 3), trained)


def test_a_classifier(desk, scenes, command):
    file = ROOT / 'configs/vlc/vlc_tiny_classification_scenes.py'
    model = apis.train(configure(file, scenes, 'run', 2, model__backbone__lora={})).model
    command('convert run merged')
    images = torch.randn(2, 3, 48, 48)
    assert_near(vlc_mm.load_model('merged')(images), model.eval()(images))


def test_the_stem_cache_serves_the_blocks_below_the_adapters(desk, scenes, stems):
    backbone = dict(fusion_depth=2, frozen_stages=2, lora={})
    options = dict(model__backbone=backbone, optim_wrapper__optimizer__lr=1e-4)
    hook = dict(type='StemCacheHook')
    apis.train(configure('vqa', scenes, 'cached', default_hooks__stem_cache=hook, **options))
    assert 0 < stems['image_stem'] <= 24 + 5
    apis.train(configure('vqa', scenes, 'plain', **options))
    cached, plain = (logged(Path(name))[-1]['accuracy'] for name in ('cached', 'plain'))
    assert cached == plain
    up = 'backbone.transformer.blocks.3.qkv.lora_up.weight'
    cached, plain = (weights(Path(name), 4)[up].flatten() for name in ('cached', 'plain'))
    assert torch.cosine_similarity(cached, plain, 0) > 0.99


def test_it_learns_on_held_out_scenes(desk):
    write_scenes(desk / 'scenes', {'train': 200, 'val': 2, 'testA': 25})
    options = dict(model__backbone__lora={}, optim_wrapper__optimizer__lr=1e-2, image_size=48)
    options.update(train_cfg__global_batch_size=16, train_cfg__val_interval=1000)
    config = configure('grounding', 'scenes', 'run', 80, **options)
    config.default_hooks.checkpoint.interval = 1000
    config.load_from = 'grounding.pth'
    before = apis.evaluate(config, 'grounding.pth')['mask_miou']
    apis.train(config)
    after = apis.evaluate(config, 'run')['mask_miou']
    print(f'mask IoU {before:.3f} before, {after:.3f} after')
    assert after > before + 0.05
    assert_base_is_unchanged(torch.load('grounding.pth')['state_dict'], weights(Path('run'), 80))


def test_only_a_real_mismatch_is_warned_of(desk, scenes, capfd):
    """With EMA, whose copy of the model loads the starting weights too."""

    def start(**options):
        config = configure('pretrain', scenes, 'run', 1, custom_hooks=[EMA], **options)
        config.val_cfg = config.val_dataloader = config.val_evaluator = None
        apis.train(config)
        return ''.join(capfd.readouterr())

    mae = str(small_mae(desk / 'mae'))
    init_cfg = dict(_delete_=True, type='Pretrained', checkpoint=mae)
    for printed in (start(load_from=mae), start(load_from=None, model__init_cfg=init_cfg)):
        assert 'New weights in: backbone.text_embed' in printed and not MISMATCH.search(printed)
    assert 'lacks mim_head.transformer' in start(model__mim_head__depth=2)
    frozen = start(load_from=mae, model__backbone__lora=dict(trainable=[]))
    assert 'no text embeddings, and they stay frozen' in frozen


def test_a_folder_gives_the_averaged_weights(desk, scenes, command):
    def run(folder, resume=None, **options):
        apis.train(
            configure('grounding', scenes, folder, model__backbone__lora={}, **options), resume
        )

    best = dict(save_best='mask_miou', prefer_best=True)
    run('plain')
    run('run', custom_hooks=[EMA], default_hooks__checkpoint=best)
    run('resumed', 'run/iter_2.pth', custom_hooks=[EMA], default_hooks__checkpoint=best)
    assert_identical(weights(Path('resumed'), 4), weights(Path('run'), 4))
    with pytest.raises(InputError, match='other LoRA targets, rank or alpha'):
        run('other', 'run/iter_2.pth', custom_hooks=[EMA], model__backbone__lora__rank=2)

    command('convert run shared')
    summary, key = describe('shared'), 'backbone.transformer.blocks.0.fc1.'
    averages = {}
    for name in ('lora_up.weight', 'lora_down.weight', 'original_layer.weight'):
        first, *rest = (
            weights(Path('plain'), n + 1)[key + name] for n in range(summary['updates'])
        )
        for value in rest:
            first = 0.75 * first + 0.25 * value
        averages[name] = first
    up, down, original = averages.values()
    shared = load_file('shared/model.safetensors')[f'{key}weight']
    torch.testing.assert_close(shared, original + up @ down, atol=1e-6, rtol=0)
    config = configure('grounding', scenes, 'tested')
    config.test_dataloader = config.val_dataloader
    assert summary['ema'] and apis.evaluate(config, 'shared') == pytest.approx(summary['scores'])


class PeakAtTwo(Hook):
    priority = 'HIGHEST'

    def after_val_epoch(self, runner, metrics):
        metrics['mask_miou'] = 1 / (1 + abs(runner.iter - 2))


@pytest.mark.extended
def test_early_stopping_keeps_its_patience_over_a_resume(desk, scenes):
    stopping = dict(type='EarlyStoppingHook', monitor='mask_miou', patience=3, min_delta=0)

    def run(folder, resume=None, **changes):
        hooks = [dict(type=f'{__name__}.PeakAtTwo'), stopping | changes]
        options = dict(custom_hooks=hooks, train_cfg__val_interval=1)
        options['default_hooks__checkpoint'] = dict(save_best='mask_miou', prefer_best=True)
        return apis.train(configure('grounding', scenes, folder, 20, **options), resume).iter

    assert run('run') == 5 and describe('run')['updates'] == 2
    assert run('resumed', 'run/iter_4.pth') == 5
    assert run('run', 'auto') == 5
    assert run('run', 'auto', patience=4) == 6


def test_two_ranks_with_all_three(desk, scenes):
    stopping = dict(type='EarlyStoppingHook', monitor='mask_miou', patience=1, min_delta=2)
    options = dict(model__backbone__lora={}, load_from=str(desk / 'pretrain.pth'))
    hooks = [EMA, stopping]
    file = write_config(
        desk / 'run', scenes, GROUNDING, hooks, train_cfg__val_interval=2, **options
    )
    Job('train', file, ranks=2).ends_with(0)
    assert describe('run')['updates'] == 4
    assert_base_is_unchanged(torch.load('pretrain.pth')['state_dict'], weights(Path('run'), 4))


def test_the_manuals_page(desk, scenes, command, monkeypatch):
    def shorten(path, options, load=apis.load_config):
        return load(path, {**options, 'train_cfg': dict(max_iters=2, global_batch_size=2)})

    monkeypatch.setattr(apis, 'load_config', shorten)
    shutil.copytree(scenes, 'work_dirs/quickstart/data')
    shutil.copy('pretrain.pth', 'work_dirs/quickstart')
    shutil.copy('photos/1.jpg', 'photo.jpg')
    for name, code in zip(('lora', 'layers'), blocks('docs/lora.md', 'python'), strict=True):
        Path(f'{name}.py').write_text(code)
    [script] = blocks('docs/lora.md', 'bash')
    for line in script.splitlines():
        command(line.removeprefix('vlc-mm '))
    assert describe('merged')['lora'] == dict(rank=8)
    command('train layers.py --work-dir layers')
    adapted = {key.split('.')[-3] for key in weights(Path('layers'), 2) if '.lora_up' in key}
    assert adapted == {'qkv', 'proj'}
