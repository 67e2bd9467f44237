"""The configs in the manual's pages on data, built on small files."""

import json
from pathlib import Path

import pytest
from mmengine.registry import DefaultScope
from mmpretrain.registry import DATASETS
from PIL import Image

from tests.manual import block
from tests.support import write_lines
from vlc_mm import apis
from vlc_mm.training.splits import apply_split_settings

pytestmark = pytest.mark.filterwarnings('error::UserWarning')


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path('my_data/photos').mkdir(parents=True)
    for number in range(10):
        Image.new('RGB', (320, 240)).save(f'my_data/photos/{number}.jpg')


def load(page, containing):
    Path('mine.py').write_text(block(page, 'python', containing))
    config = apis.load_config('mine.py')
    apply_split_settings(config)
    return config


def read_samples(config):
    """Return the training samples and the validation samples."""
    with DefaultScope.overwrite_default_scope('mmpretrain'):
        loaders = config.train_dataloader, config.val_dataloader
        return [DATASETS.build(loader.dataset).load_data_list() for loader in loaders]


def test_one_file_is_split():
    row = json.loads(block('docs/grounding-data.md', 'json', 'bbox'))
    rows = [dict(row, image=f'photos/{number}.jpg') for number in range(10)]
    write_lines(Path('my_data/labels.jsonl'), rows)
    train, val = read_samples(load('docs/data.md', 'val_ratio'))
    assert (len(train), len(val)) == (8, 2)


def test_a_detection_file_is_split_and_relabeled():
    content = dict(
        images=[dict(id=n, file_name=f'photos/{n}.jpg') for n in range(10)],
        categories=[dict(id=1, name='cls_1'), dict(id=2, name='dog')],
        annotations=[dict(image_id=n, category_id=1, bbox=[12, 40, 180, 150]) for n in range(10)],
    )
    Path('my_data/instances.json').write_text(json.dumps(content))
    train, val = read_samples(load('docs/grounding-data.md', 'label_map'))
    assert len(train) == 16
    assert [(s['text'], len(s['gt_bboxes'])) for s in val] == [('red cap', 1), ('dog', 0)] * 2


def test_the_refcoco_config_reads_other_files():
    row = json.loads(block('docs/grounding-data.md', 'json', 'bbox'))
    for split in ('train', 'val'):
        write_lines(Path(f'my_data/{split}.jsonl'), [row])
    for [sample] in read_samples(load('docs/grounding-data.md', 'vlc_base_grounding')):
        assert sample['gt_bboxes'].tolist() == [[12, 40, 192, 190]]


def test_arrow_files_replace_the_corpora():
    corpora = load('docs/data.md', 'arrow').train_dataloader.dataset.datasets
    assert corpora[-1].ann_file == 'arrow/vg.arrow'
