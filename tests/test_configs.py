import re
from runpy import run_path

import mmengine
import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.runner import Runner
from mmpretrain.models import ImageClassifier
from mmpretrain.registry import MODELS

from tests.support import ROOT, python
from vlc_mm import InputError
from vlc_mm.apis import load_config

CONFIGS = sorted(ROOT.glob('configs/[!_]*/*.py'))


def optimised(name):
    config = load_config(ROOT / 'configs/vlc' / name)
    with torch.device('meta'):
        model = MODELS.build(config.model)
    groups = build_optim_wrapper(model, config.optim_wrapper).optimizer.param_groups
    names = {parameter: name for name, parameter in model.named_parameters()}
    return config, model, {names[p]: group for group in groups for p in group['params']}


@pytest.mark.slow
def test_every_config_builds_in_a_fresh_process_and_is_indexed():
    built = python(ROOT / 'tests/build_configs.py', *CONFIGS, HF_HUB_OFFLINE='1').stdout
    assert re.findall('^built (.*)', built, re.MULTILINE) == [file.stem for file in CONFIGS]
    indexes = sorted(mmengine.load(ROOT / 'model-index.yml')['Import'])
    indexed = [model for index in indexes for model in mmengine.load(ROOT / index)['Models']]
    assert [(m['Name'], ROOT / m['Config']) for m in indexed] == [(f.stem, f) for f in CONFIGS]


def test_the_table_of_configs_is_current():
    table = (ROOT / 'configs/README.md').read_text()
    write_readme = run_path(str(ROOT / 'tools/docs/config_table.py'))['write_readme']
    assert table == write_readme(), 'Run: python tools/docs/config_table.py'
    rows = dict(re.findall(r'^\| \[.*?\]\((.*?)\) \| (.*) \|$', table, re.MULTILINE))
    assert sorted(ROOT / 'configs' / path for path in rows) == CONFIGS
    assert len(set(rows.values())) == len(rows)  # A copied config needs its own description.


def test_the_docs_name_only_configs_that_exist():
    pages = [ROOT / 'README.md', *ROOT.glob('docs/**/*.md')]
    text = ''.join(page.read_text() for page in pages)
    text = re.sub(r'vlc_mm::_base_/\S+', '', text)  # These are parts, and not whole configs.
    prefixes = r'vlc_(?:base|large|small|tiny|coco|siglip)|vilt_b32|resnet\d+_(?:coco|small)'
    named = set(re.findall(rf'\b(?:{prefixes}|tiny_scenes)_[a-z0-9_]+\b(?![*{{])', text))
    assert named and named <= {file.stem for file in CONFIGS}


@pytest.mark.parametrize(
    ('task', 'side'), [('vqa', 480), ('nlvr2', 384), ('retrieval_coco', 384)], ids=str
)
def test_appendix_b(task, side):
    config, model, groups = optimised(f'vlc_base_{task}.py')
    assert (config.train_cfg.max_epochs, model.backbone.grid) == (10, (side // 16,) * 2)
    assert max(group['lr'] for group in groups.values()) == 5e-4
    sizes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    name, shape = {
        'nlvr2': ('nlvr2_head.layers.0.weight', (1536, 1536)),
        'vqa': ('vqa_head.layers.3.weight', (3129, 1536)),
        'retrieval_coco': ('itm_head.classifier.weight', (2, 768)),
    }[task]
    assert sizes[name] == shape


def test_imagenet_decays_by_layer():
    _, model, groups = optimised('vlc_base_imagenet.py')
    assert (type(model), model.backbone.grid) == (ImageClassifier, (24, 24))
    parts = 'head.fc.weight', 'backbone.transformer.blocks.11.fc1.weight'
    rates = [groups[name]['lr'] for name in (*parts, 'backbone.patch_embed.projection.weight')]
    assert rates == pytest.approx([2e-3, 2e-3 * 0.65, 2e-3 * 0.65**13])


@pytest.mark.parametrize(('size', 'depth'), [('base', 12), ('large', 24)])
def test_the_papers_recipes(size, depth):
    config, model, groups = optimised(f'vlc_{size}_pretrain.py')
    assert (config.train_cfg.global_batch_size, config.train_cfg.max_iters) == (4096, 200_000)
    assert {group['lr'] for group in groups.values()} == {1e-4}
    assert groups['backbone.transformer.blocks.0.qkv.weight']['weight_decay'] == 0.01
    assert groups['backbone.transformer.norm.weight']['weight_decay'] == 0
    assert (model.mlm_head.mask_ratio, model.mim_head.mask_ratio) == (0.15, 0.6)
    assert (len(model.mim_head.transformer.blocks), model.backbone.grid) == (8, (24, 24))

    config, model, groups = optimised(f'vlc_{size}_grounding_refcoco.py')
    assert config.train_cfg.max_epochs == 50
    parts = (
        'transformer.norm.weight',
        f'transformer.blocks.{depth - 1}.fc1.weight',
        'text_embed.words',
    )
    rates = [groups[f'backbone.{part}']['lr'] for part in parts]
    assert rates == pytest.approx([5e-4, 2.5e-4, 5e-4 * 0.5 ** (depth + 1)], rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ('name', 'folder'),
    [
        ('vlc_base_pretrain', 'coco-tiny'),
        ('vlc_base_grounding_refcoco', 'refcoco-mini'),
        ('vlc_base_grounding_from_mae', 'refcoco-mini'),
    ],
)
def test_one_option_moves_the_data_root_or_the_image_size(real_data, name, folder):
    options = {'data_root': str(real_data / folder), 'image_size': [96, 128]}
    config = load_config(f'vlc_mm::vlc/{name}.py', options)
    assert config.model.backbone.img_size == [96, 128]
    for stage in ('train', 'val', 'test'):
        data = Runner.build_dataloader({**config[f'{stage}_dataloader'], 'num_workers': 0}).dataset
        assert {data[index]['inputs'].shape for index in range(30)} == {(3, 96, 128)}


def test_the_data_root_of_a_config_that_inherits(tmp_path):
    file, base = tmp_path / 'mine.py', "_base_ = 'vlc_mm::vlc/vlc_base_pretrain.py'\n"
    file.write_text(base + "data_root = '/mine'")
    assert load_config(file).test_dataloader.dataset.data_root == '/mine'
    assert load_config(file, {'data_root': '/new'}).test_dataloader.dataset.data_root == '/new'
    file.write_text(base + "train_dataloader = dict(dataset=dict(data_root='/mine'))")
    with pytest.raises(InputError, match=r"\['/mine', 'data/coco'\]"):
        load_config(file, {'data_root': '/new'})


@pytest.mark.parametrize(
    'name',
    [
        *('vlc_small_pretrain', 'vlc_tiny_pretrain_scenes', 'vlc_tiny_grounding_scenes'),
        *('vlc_base_grounding_from_mae', 'vlc_base_vqa_custom', 'vlc_base_retrieval_from_mae'),
    ],
)
def test_recipes_for_a_laptop_do_not_inherit_a_gpus_micro_batch(name):
    assert load_config(f'vlc_mm::vlc/{name}.py').train_dataloader.batch_size <= 32


def test_the_recipe_for_one_node_changes_only_the_schedule():
    ours, papers = (
        load_config(f'vlc_mm::vlc/vlc_base_pretrain_{n}.py') for n in ('one_node', '4m')
    )
    changed = {key for key in ours if ours[key] != papers[key]}
    assert changed == {'train_cfg', 'auto_scale_lr', 'work_dir'}
    assert (ours.train_cfg.max_iters, ours.train_cfg.max_epochs) == (None, 30)
    assert ours.train_cfg.global_batch_size == 8 * ours.train_dataloader.batch_size
