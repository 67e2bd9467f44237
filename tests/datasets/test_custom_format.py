"""The manual's format, from one file outside the package: checked, trained on and tested on."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.manual import block
from tests.support import PRETRAIN, as_flags, small_siglip
from vlc_mm import InputError
from vlc_mm.cli import main
from vlc_mm.datasets import GroundingDataset, ImageCaptionDataset
from vlc_mm.datasets.formats import FORMATS, AnnotationFormat, Record

PAGE = 'docs/data.md'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's folder with the page's module and data. What it registers is forgotten after."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(FORMATS, '_module_dict', dict(FORMATS.module_dict))
    Path('region_lines.py').write_text(block(PAGE, 'python', 'register_module'))
    Path('my_data/photos').mkdir(parents=True)
    for number, colour in ((1, 'red'), (2, 'blue')):
        Image.new('RGB', (320, 240), colour).save(f'my_data/photos/{number}.jpg')
    lines = block(PAGE, 'text', 'photos/1.jpg') + 'photos/2.jpg 0 0 99 99 a blue square\n'
    for split in ('train', 'val'):
        Path(f'my_data/{split}.regions').write_text(lines)
    yield
    sys.modules.pop('region_lines', None)


def train_and_test(config, options):
    """Returns the metrics of the test."""
    options = {'data_root': 'my_data', 'train_cfg.max_iters': 1, **options}
    options.update({f'{stage}_dataloader.num_workers': 0 for stage in ('train', 'val', 'test')})
    flags = ['--work-dir', 'run', *as_flags({**options, 'train_cfg.global_batch_size': 2})]
    assert 'region_lines' not in FORMATS.module_dict
    assert main(['train', config, *flags]) == 0
    assert main(['test', config, 'run', '--out=test.json', '--out-item=metrics', *flags]) == 0
    return json.loads(Path('test.json').read_text())


def test_check_data_reads_it_by_name_or_by_detection(capsys):
    _, *arguments = shlex.split(block(PAGE, 'bash', 'check-data'))
    for words in (arguments, arguments[:-2]):
        assert main(words) == 0
        expected = 'layout: region_lines\ntask: grounding\nsamples: 2\nimages: 2\nboxes: 2\n'
        assert expected in capsys.readouterr().out
    for line, problem in (
        ('photos/1.jpg 1 2 999 4 far', 'line 1: the box from (1, 2) to (999, 4) lies outside'),
        ('photos/1.jpg 5 5 5 9 thin', 'line 1: the box [5, 5, 5, 9] has no area'),
        ('photos/1.jpg too short', "train.regions cannot be read as 'region_lines'"),
    ):
        Path('my_data/train.regions').write_text(line)
        assert main(arguments) == 1
        assert problem in capsys.readouterr().out


@pytest.mark.slow
def test_grounding_trains_and_tests_on_it():
    small_siglip(Path('siglip'))
    Path('mine.py').write_text(block(PAGE, 'python', 'custom_imports'))
    options = {'image_size': 32, 'model.init_cfg.checkpoint': 'siglip'}
    metrics = train_and_test('mine.py', {**options, 'train_cfg.max_epochs': None})
    assert any('box_accuracy' in name for name in metrics)
    sample = GroundingDataset('my_data/val.regions', format='region_lines')[0]
    assert sample['gt_bboxes'].tolist() == [[12, 40, 192, 190]]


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
    Path('my_data/a.jsonl').write_text('{"photo": "photos/1.jpg", "says": "hello"}')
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
