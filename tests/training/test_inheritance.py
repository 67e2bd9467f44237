import re

import pytest
from mmengine.config import Config

from tests.support import ROOT
from vlc_mm import InputError
from vlc_mm.apis import load_config
from vlc_mm.config_tree import nested_dicts

pytestmark = pytest.mark.filterwarnings('error::UserWarning')

REFCOCO = 'vlc_mm::vlc/vlc_base_grounding_refcoco.py'
SECTIONS = ('model', 'train_dataloader', 'val_dataloader', 'test_dataloader')


@pytest.fixture
def write(tmp_path):
    def write(name, base, *lines):
        file = tmp_path / f'{name}.py'
        file.write_text('\n'.join([f'_base_ = {base!r}', *lines]))
        return str(file)

    return write


def sections(config):
    copied = Config({name: config[name] for name in SECTIONS}).to_dict()
    for part in nested_dicts(copied):
        part.pop('_scope_', None)
    return copied


def size_of(config, stage):
    return config[f'{stage}_dataloader'].dataset.pipeline[-2].size


@pytest.mark.parametrize(
    'name',
    [
        'vlc/vlc_siglip_grounding',
        'vlc/vlc_base_grounding_fast',
        'vlc/vlc_base_pretrain_4m',
        'vlc/vlc_tiny_nlvr_scenes',
        'self_retrieval/vlc_coco_1_mle',
    ],
)
def test_the_shortcuts_in_a_file_equal_those_on_the_command_line(write, name):
    base = f'vlc_mm::{name}.py'
    config = load_config(write('mine', base, "data_root = 'my data'", 'image_size = [64, 96]'))
    expected = load_config(base, dict(data_root='my data', image_size=[64, 96]))
    assert sections(config) == sections(expected) != sections(load_config(base))


def test_the_shortcuts_pass_through_levels_and_a_nested_key_wins(write):
    write('first', REFCOCO, 'image_size = 64', "data_root = 'one'")
    write(
        'second',
        './first.py',
        'image_size = 96',
        "data_root = 'two'",
        'model = dict(backbone=dict(img_size=128))',
        "val_dataloader = dict(dataset=dict(data_root='other'))",
        'train_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))',
    )
    config = load_config(write('third', './second.py', "log_level = 'INFO'"))
    assert [size_of(config, stage) for stage in ('train', 'val', 'test')] == [(96, 96)] * 3
    assert (len(config.train_dataloader.dataset.pipeline), config.model.backbone.img_size) == (
        3,
        128,
    )
    assert [config[name].dataset.data_root for name in SECTIONS[1:]] == ['two', 'other', 'two']

    config = load_config(write('fourth', './second.py', "data_root = 'four'"), dict(image_size=32))
    assert [config[name].dataset.data_root for name in SECTIONS[1:]] == ['four', 'other', 'four']
    assert (size_of(config, 'val'), config.model.backbone.img_size) == ((32, 32), 32)


def test_a_dump_keeps_its_meaning(write, tmp_path):
    file = write('mine', REFCOCO, 'image_size = 64', 'model = dict(backbone=dict(img_size=128))')
    load_config(file).dump(tmp_path / 'new.py')
    assert sections(load_config(tmp_path / 'new.py')) == sections(load_config(file))

    # Earlier releases trained such a file at the base's size, and dumped the unused variable.
    Config.fromfile(write('mine', REFCOCO, 'image_size = 64')).dump(tmp_path / 'old.py')
    with pytest.warns(UserWarning, match='image_size = 64 in .*old.py has no effect'):
        assert sections(load_config(tmp_path / 'old.py')) == sections(load_config(REFCOCO))


def test_only_a_shortcut_in_your_own_file_is_warned_of(write):
    base = 'vlc_mm::_base_/tiny_scenes.py'
    lines = (
        "model = dict(type='VLCGrounding', **_base_.tiny)",
        "train_dataloader = dict(dataset=dict(type='GroundingDataset', data_root='own'))",
    )
    assert load_config(write('mine', base, *lines)).train_dataloader.dataset.data_root == 'own'
    with pytest.warns(UserWarning, match="data_root = 'other' in .*mine.py has no effect"):
        load_config(write('mine', base, "data_root = 'other'", *lines))


@pytest.mark.parametrize(
    ('line', 'remedy'),
    [
        ('lr = 0.1', 'optim_wrapper.optimizer.lr'),
        ('train_pipeline = []', 'train_dataloader.dataset.pipeline'),
        ("load_form = 'a.pth'", 'load_from'),
    ],
)
def test_a_variable_that_nothing_reads_is_warned_of(write, line, remedy):
    write('first', REFCOCO, line)
    with pytest.warns(UserWarning, match=f'first.py sets .* Did you mean {remedy}'):
        load_config(write('second', './first.py'))


def test_a_variable_that_a_config_reads_is_not_warned_of(write):
    write('first', REFCOCO, 'rate = 0.1', 'size = 4', 'train_dataloader = dict(batch_size=size)')
    file = write('second', './first.py', 'optim_wrapper = dict(optimizer=dict(lr=_base_.rate))')
    assert load_config(file).optim_wrapper.optimizer.lr == 0.1


def test_in_other_packages_configs_they_stay_variables(write):
    file = write('mine', 'mmpretrain::resnet/resnet18_8xb32_in1k.py', 'image_size = 64')
    with pytest.warns(UserWarning, match='sets image_size, which nothing reads'):
        assert 'img_size' not in load_config(file).model.backbone


def test_a_wrong_size_in_a_file_is_refused(write):
    with pytest.raises(InputError, match=r"mine\.py.*image_size is '64'"):
        load_config(write('mine', REFCOCO, "image_size = '64'"))


@pytest.mark.slow
def test_shipped_configs_that_set_a_shortcut_read_the_same_in_other_tools():
    setting = re.compile('^(image_size|data_root) =', re.MULTILINE)
    files = [file for file in ROOT.glob('configs/[!_]*/*.py') if setting.search(file.read_text())]
    assert len(files) > 10
    for file in files:
        config = load_config(file)
        config.pop('work_dir')
        assert config.to_dict() == Config.fromfile(file).to_dict(), file.name


def test_a_pathlib_path_can_be_dumped(write):
    config = load_config(
        write('mine', REFCOCO, 'import pathlib', "data_root = pathlib.Path('one')")
    )
    assert "\ndata_root='one'" in config.pretty_text.replace(' ', '')
