import json
import warnings
from copy import deepcopy
from pathlib import Path

import pytest
from mmpretrain.registry import DATASETS

from tests.datasets.test_splits import expected_held_out, make_row, photos, write_data
from tests.support import GROUNDING, write_lines
from vlc_mm.apis import load_config, train
from vlc_mm.errors import InputError
from vlc_mm.training import stages
from vlc_mm.training.splits import apply_split_settings

SIGLIP = 'vlc/vlc_siglip_grounding.py'
ONE_FILE = "data_root = 'my_data'\nann_file = 'labels.jsonl'\nval_ratio = 0.3\n"
HELD_OUT = expected_held_out(20, 0.3)


@pytest.fixture(autouse=True)
def my_data(tmp_path, monkeypatch):
    """One file that serves every task."""
    monkeypatch.chdir(tmp_path)
    rows = [make_row('GroundingDataset', f'{n}.jpg', answer=f'a{n}') for n in range(20)]
    write_data(Path('my_data'), rows)
    write_lines(Path('my_data/val.jsonl'), rows[:2])
    return rows


def resolve(text=ONE_FILE, base=SIGLIP, **options):
    Path('mine.py').write_text(f"_base_ = 'vlc_mm::{base}'\n{text}")
    return reload('mine.py', **options)


def reload(file, **options):
    config = load_config(file, {key.replace('__', '.'): value for key, value in options.items()})
    apply_split_settings(config)
    return config


def divide(config):
    loaders = (config.train_dataloader, config.val_dataloader, config.test_dataloader)
    datasets = (dict(loader.dataset, pipeline=[], serialize_data=False) for loader in loaders)
    return [photos(DATASETS.build(dataset)) for dataset in datasets]


def files(config):
    return [config[f'{stage}_dataloader'].dataset.ann_file for stage in ('train', 'val', 'test')]


@pytest.mark.slow
@pytest.mark.parametrize(
    'base',
    [
        'vlc/vlc_base_grounding_fast.py',
        'vlc/vlc_base_grounding_from_mae.py',
        'vlc/vlc_small_pretrain.py',
        'vlc/vlc_base_vqa_custom.py',
        'vlc/vlc_base_retrieval_from_mae.py',
        'self_retrieval/resnet18_small_3_mle.py',
    ],
)
def test_five_lines_divide_one_file(base):
    assert divide(resolve(base=base)) == [set(range(20)) - HELD_OUT, HELD_OUT, HELD_OUT]


@pytest.mark.slow
def test_options_a_second_call_and_the_dump_all_agree():
    config = resolve()
    as_options = resolve('', data_root='my_data', ann_file='labels.jsonl', val_ratio=0.3)
    assert divide(as_options) == divide(config) == [set(range(20)) - HELD_OUT, HELD_OUT, HELD_OUT]
    again = deepcopy(config)
    apply_split_settings(again)
    config.dump('dump.py')
    assert again.pretty_text == reload('dump.py').pretty_text == config.pretty_text
    assert divide(reload('dump.py', val_ratio=0.6))[1] == expected_held_out(20, 0.6)
    assert divide(reload('dump.py', test_dataloader__dataset__ann_file='val.jsonl'))[2] == {0, 1}


def test_the_files_own_splits(my_data):
    splits = ['train'] * 17 + ['valid', 'test', 'test']
    rows = [dict(row, split=split) for row, split in zip(my_data, splits, strict=True)]
    write_lines(Path('my_data/split.jsonl'), rows)
    config = resolve("data_root = 'my_data'\nann_file = 'split.jsonl'")
    assert divide(config) == [set(range(17)), {17}, {18, 19}]
    with pytest.raises(InputError, match=r"labels\.jsonl has no split 'val'\. Set val_ratio"):
        divide(resolve(val_ratio=None))


def test_a_test_file_of_ones_own_is_kept_and_scored_whole():
    own = "test_dataloader = dict(dataset=dict(ann_file='val.jsonl'))"
    assert divide(resolve(ONE_FILE + own))[1:] == [HELD_OUT, {0, 1}]
    assert files(resolve(test_dataloader__dataset__ann_file='new.jsonl'))[2] == 'new.jsonl'
    with pytest.raises(InputError, match=r'val_dataloader from labels\.jsonl.*set to val\.jsonl'):
        resolve(ONE_FILE + own.replace('test_', 'val_'))


def test_val_ratio_alone_divides_the_training_file():
    assert files(resolve('val_ratio = 0.2')) == ['train.jsonl'] * 3
    config = resolve('val_ratio = 0.2', 'vlc/vlc_base_nlvr2.py')
    assert files(config) == ['train.json', 'train.json', 'test1.json']


def test_a_plain_variable_keeps_its_meaning():
    text = "ann_file = 'a.jsonl'\ntrain_dataloader = dict(dataset=dict(ann_file=ann_file))"
    with warnings.catch_warnings():
        warnings.filterwarnings('error', 'ann_file')
        config = resolve(text)
        config.dump('dump.py')
        assert files(config) == files(reload('dump.py')) == ['a.jsonl', 'val.jsonl', 'val.jsonl']
    Path('dump.py').write_text(config.pretty_text + 'val_ratio = 0.25\n')
    with pytest.warns(UserWarning, match='val_ratio = 0.25 in dump.py is only a variable'):
        reload('dump.py')


@pytest.mark.parametrize(
    ('base', 'options', 'message'),
    [
        ('vlc/vlc_base_grounding_refcoco.py', dict(ann_file='a'), 'has RefCOCOGrounding'),
        ('vlc/vlc_base_pretrain_4m.py', dict(val_ratio=0.1), 'has several data sets'),
        (SIGLIP, dict(val_ratio='20%'), "val_ratio is '20%'"),
        (SIGLIP, dict(ann_file=['a', 'b']), 'one annotation file'),
    ],
)
def test_settings_that_cannot_apply_are_refused(base, options, message):
    with pytest.raises(InputError, match=message):
        resolve('', base, **options)


@pytest.mark.slow
def test_split_in_place_of_splits_is_refused_before_the_model_is_built(scenes, shelf, command):
    options = f'data_root={scenes} test_dataloader.dataset.split=refcoco_val'
    _, errors = command(f'test {GROUNDING} {shelf}/grounding.pth --cfg-options {options}', 2)
    assert 'RefCOCOGrounding' in errors[-1] and 'splits' in errors[-1]
    assert not Path('work_dirs').exists()


def test_check_data_reports_the_division_and_shared_photos(command):
    def list_notes(options):
        printed, _ = command(f'check-data mine.py --json --no-images --cfg-options {options}')
        return [' '.join(report['notes']) for report in json.loads(''.join(printed))['datasets']]

    resolve("data_root = 'my_data'")
    notes = list_notes('train_dataloader.dataset.ann_file=labels.jsonl')
    assert '2 of the 2 val photos are also in the training set' in notes[1]
    notes = list_notes('ann_file=labels.jsonl val_ratio=0.3')
    assert f'val has {len(HELD_OUT)} annotation(s) on {len(HELD_OUT)} photo' in notes[0]
    assert 'also in the training set' not in ' '.join(notes)


@pytest.mark.slow
@pytest.mark.parametrize('is_divided', [True, False])
def test_a_run_logs_the_division_or_the_leak(scenes, is_divided):
    options = {
        'model.tokenizer': f'{scenes}/vocab.txt',
        'model.vqa_head.num_answers': 20,
        'load_from': None,
        'train_cfg.max_iters': 1,
        'train_cfg.global_batch_size': 2,
        'work_dir': 'run',
    }
    for stage in ('train', 'val'):
        dataset = dict(data_root='my_data', data_prefix='', ann_file='labels.jsonl')
        options.update({f'{stage}_dataloader.dataset.{k}': value for k, value in dataset.items()})
    options.update(dict(val_ratio=0.3) if is_divided else {})
    runner = train(load_config('vlc_mm::vlc/vlc_tiny_vqa_scenes.py', options))
    log = next(Path('run').glob('*/*.log')).read_text()
    assert ('held out by val_ratio=0.3' in log) == is_divided
    assert ('20 of the 20 val photos are also in the training set' in log) != is_divided
    trained = set(range(20)) - (HELD_OUT if is_divided else set())
    assert set(runner.model.answers) == {f'a{n}' for n in trained}


def test_a_chain_gives_a_files_shortcuts_to_every_stage(tmp_path, monkeypatch, command):
    lines = ["_base_ = 'vlc_mm::self_retrieval/resnet18_small_4_reinforce.py'", 'val_ratio = 0.2']
    lines += ["data_root = 'mine'", "ann_file = 'all.csv'"]
    (file := tmp_path / 'mine.py').write_text('\n'.join(lines))
    configs = []
    monkeypatch.setattr(stages, 'train_stages', lambda chain, _: configs.extend(chain))
    command(f'train {file} --chain --cfg-options val_ratio=0.3')
    datasets = [config.train_dataloader.dataset for config in configs]
    assert [(d.data_root, d.ann_file, d.val_ratio) for d in datasets] == [
        ('mine', 'all.csv', 0.3)
    ] * 4
