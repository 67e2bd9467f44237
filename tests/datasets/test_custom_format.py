"""The tutorial's format, from one file outside the package: checked, trained on and tested on."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from runpy import run_path

import pytest

from tests.manual import block
from tests.support import PRETRAIN, as_flags, small_siglip
from vlc_mm import InputError
from vlc_mm.cli import main
from vlc_mm.datasets import GroundingDataset, ImageCaptionDataset
from vlc_mm.datasets.formats import FORMATS, AnnotationFormat, Record

PAGE = 'docs/tutorials/add-a-format.md'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's folder with the page's module and data. What it registers is forgotten after."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(FORMATS, '_module_dict', dict(FORMATS.module_dict))
    Path('region_lines.py').write_text(block(PAGE, 'python', 'register_module'))
    Path('make_data.py').write_text(block(PAGE, 'python', 'ImageDraw'))
    Path('regions.py').write_text(block(PAGE, 'python', 'custom_imports'))
    run_path('make_data.py')
    yield
    sys.modules.pop('region_lines', None)


def arguments_of(containing):
    """The arguments of the `vlc-mm` command in the tutorial's block that has this text."""
    words = shlex.split(block(PAGE, 'bash', containing))
    return words[words.index('vlc-mm') + 1 :]


def train_and_test(config, options):
    """Returns the metrics of the test."""
    options = {'data_root': 'my_data', 'train_cfg.max_iters': 1, **options}
    options.update({f'{stage}_dataloader.num_workers': 0 for stage in ('train', 'val', 'test')})
    flags = ['--work-dir', 'run', *as_flags({**options, 'train_cfg.global_batch_size': 2})]
    assert 'region_lines' not in FORMATS.module_dict
    assert main(['train', config, *flags]) == 0
    assert main(['test', config, 'run', '--out=test.json', '--out-item=metrics', *flags]) == 0
    return json.loads(Path('test.json').read_text())


def test_the_sample_data_is_as_shown():
    shown = block(PAGE, 'text', 'photos/train0.jpg')
    assert Path('my_data/train.regions').read_text().startswith(shown)


def test_check_data_prints_what_is_shown(capsys):
    assert main(arguments_of('check-data my_data/train.regions')) == 0
    assert capsys.readouterr().out == block(PAGE, 'text', 'problems: 0')
    echo = block(PAGE, 'bash', 'bad.regions').splitlines()[0]
    subprocess.run(['bash', '-ec', echo], check=True)
    assert main(arguments_of('bad.regions')) == 1
    assert capsys.readouterr().out.endswith(block(PAGE, 'text', 'problems: 1'))


def test_browse_draws_it():
    assert main(arguments_of('browse')) == 0
    assert Path('sheet.png').is_file()


def test_check_data_reads_it_by_name_or_by_detection(capsys):
    arguments = arguments_of('check-data my_data/train.regions')
    for words in (arguments, [*arguments, '--format', 'region_lines']):
        assert main(words) == 0
        expected = 'layout: region_lines\ntask: grounding\nsamples: 80\nimages: 40\nboxes: 80\n'
        assert expected in capsys.readouterr().out
    for line, problem in (
        ('photos/val1.jpg 1 2 999 4 far', 'line 1: the box from (1, 2) to (999, 4) lies outside'),
        ('photos/val1.jpg 5 5 5 9 thin', 'line 1: the box [5, 5, 5, 9] has no area'),
        ('photos/val1.jpg too short', "train.regions cannot be read as 'region_lines'"),
    ):
        Path('my_data/train.regions').write_text(line)
        assert main(arguments) == 1
        assert problem in capsys.readouterr().out


@pytest.mark.slow
def test_grounding_trains_and_tests_on_it():
    small_siglip(Path('siglip'))
    options = {'image_size': 32, 'model.init_cfg.checkpoint': 'siglip'}
    options.update({f'{stage}_dataloader.num_workers': 0 for stage in ('train', 'val', 'test')})
    flags = as_flags({**options, 'train_cfg.max_epochs': None, 'train_cfg.max_iters': 1})
    assert 'region_lines' not in FORMATS.module_dict
    assert main([*arguments_of('vlc-mm train'), *flags]) == 0
    assert (
        main([*arguments_of('vlc-mm test'), '--out=test.json', '--out-item=metrics', *flags]) == 0
    )
    assert any('box_accuracy' in name for name in json.loads(Path('test.json').read_text()))
    sample = GroundingDataset('my_data/train.regions', format='region_lines')[0]
    corners = block(PAGE, 'text', 'photos/train0.jpg').split()[1:5]
    assert sample['gt_bboxes'].tolist() == [list(map(int, corners))]


def test_pretraining_trains_and_tests_on_it(scenes, capfd):
    shutil.copy(scenes / 'vocab.txt', 'my_data')
    config = block(PAGE, 'python', 'custom_imports').partition('\n')[2]
    Path('mine.py').write_text(f'_base_ = {PRETRAIN!r}\n{config}')
    options = {f'{stage}_dataloader.dataset.data_prefix': '' for stage in ('train', 'val', 'test')}
    metrics = train_and_test('mine.py', {**options, 'model.tokenizer': 'my_data/vocab.txt'})
    assert any('itm_accuracy' in name for name in metrics)
    capfd.readouterr()
    assert (
        main(['check-data', 'mine.py', '--json', *as_flags({'data_root': 'my_data', **options})])
        == 0
    )
    assert json.loads(capfd.readouterr().out)['task'] == 'captions'


def test_editing_the_format_rebuilds_its_index():
    __import__('region_lines')

    def index_inode():
        return ImageCaptionDataset('my_data/train.regions').index.path.stat().st_ino

    first = index_inode()
    assert index_inode() == first
    Path('region_lines.py').write_text('# Edited.\n')
    assert index_inode() != first


def test_it_wins_over_a_shipped_format_and_over_that_ones_index():
    Path('my_data/a.jsonl').write_text('{"photo": "photos/val1.jpg", "says": "hello"}')
    with pytest.raises(InputError, match='has no "image"'):
        ImageCaptionDataset('my_data/a.jsonl')

    @FORMATS.register_module('sayings')
    class Sayings(AnnotationFormat):
        def matches(self, file):
            return 'says' in file.keys

        def read(self, file):
            yield Record(file.json['photo'], file.json['says'])
            yield Record(file.json['photo'], ' ')

    data = ImageCaptionDataset('my_data/a.jsonl', max_bad_records=0.5)
    assert [sample['text'] for sample in data.load_data_list()] == ['hello']
    assert 'a.jsonl, record 1: the text is empty' in data.notes[0]
