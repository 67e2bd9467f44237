import random
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert

from tests.datasets.box_files import WRITERS, GroundingDataset, write_csv
from tests.support import write_lines
from vlc_mm import InputError, apis
from vlc_mm.datasets import MMDetGrounding
from vlc_mm.datasets.annotations.base import AnnotationSource
from vlc_mm.datasets.annotations.reading import detect_task

CONVENTIONS = list(product(('xywh', 'xyxy', 'cxcywh'), ('pixels', 'fraction', 'percent')))


def draw_rows(folder, seed, counts=(0, 1, 1, 2, 3)):
    """Six photos of different sizes, each with some xyxy boxes for each of three texts."""
    rng, rows = random.Random(seed), []
    for number, height in enumerate(rng.sample(range(200, 400), 6)):
        size = height, rng.randrange(200, 400)
        Image.new('L', size[::-1]).save(folder / f'{number}.jpg')
        for text in ('dog', 'red car', 'traffic light'):
            boxes = []
            for _ in range(rng.choice(counts) if number else 1):
                (y1, y2), (x1, x2) = (sorted(rng.sample(range(0, s * 4, 9), 2)) for s in size)
                boxes.append([x1 / 4, y1 / 4, x2 / 4, y2 / 4])
            rows.append(dict(image=f'{number}.jpg', text=text, size=size, boxes=boxes))
    return rows


def restate(rows, box_format, units):
    def convert(row):
        boxes = torch.tensor(row['boxes'], dtype=torch.float64).reshape(-1, 4)
        if units != 'pixels':
            boxes *= (100 if units == 'percent' else 1) / torch.tensor(row['size'][::-1] * 2)
        return box_convert(boxes, 'xyxy', box_format).tolist()

    return [dict(row, boxes=convert(row)) for row in rows]


def assert_reads(path, rows, **settings):
    data = GroundingDataset(str(path), test_mode=True, **settings)
    read = {((s['height'], s['width']), s['text']): s['gt_bboxes'] for s in data}
    assert len(data) == len(read) == len(rows)
    for row in rows:
        expected = np.reshape(row['boxes'], (-1, 4))
        np.testing.assert_allclose(read[row['size'], row['text']], expected, atol=1e-3)


@pytest.mark.parametrize('name', WRITERS)
def test_the_same_boxes_come_back_from_every_format_and_convention(tmp_path, name):
    write, default, counts = WRITERS[name]
    for seed, (box_format, units) in enumerate(CONVENTIONS):
        rows = [row for row in draw_rows(tmp_path, seed) if len(row['boxes']) in counts]
        path = write(tmp_path, restate(rows, box_format, units))
        assert_reads(path, rows, box_format=box_format, box_units=units)
        if (box_format, units) == (default, 'pixels'):
            assert_reads(path, rows)
            assert detect_task(AnnotationSource(Path(path))) == 'grounding'


@pytest.mark.parametrize(('box_format', 'units'), CONVENTIONS[1:])
def test_a_file_in_another_convention_is_refused_naming_it(tmp_path, box_format, units):
    rows = restate(draw_rows(tmp_path, 0, counts=[4]), box_format, units)
    with pytest.raises(InputError) as refusal:
        GroundingDataset(WRITERS['json_lines'][0](tmp_path, rows))
    flags = [f'--box-format {box_format}'] * (box_format != 'xywh')
    flags += [f'--box-units {units}'] * (units != 'pixels')
    assert f'(check-data: {" ".join(flags)})' in str(refusal.value)


def test_corners_are_refused_by_the_stated_size_with_no_photo(tmp_path):
    row = dict(img_path='a.jpg', expression='cup', bbox=[90, 50, 140, 95], height=100, width=150)
    path = write_lines(tmp_path / 'a.jsonl', [row])
    [problem] = GroundingDataset(path, lazy_init=True).check_expressions()[1]
    assert 'line 1' in problem and "box_format='xyxy'" in problem
    [record], _, _ = GroundingDataset(path, box_format='xyxy', lazy_init=True).check_expressions()
    assert record.box == (90, 50, 140, 95)


def test_one_bad_row_is_not_taken_for_another_convention(tmp_path):
    Image.new('L', (100, 100)).save(tmp_path / 'a.jpg')
    boxes = [[20 + n, 40, 10, 10] for n in range(20)] + [[95, 40, 10, 10]]
    rows = [dict(image='a.jpg', text='cup', bbox=box) for box in boxes]
    with pytest.raises(InputError, match=r'line 21: .* lies outside a\.jpg[^=]*$'):
        GroundingDataset(write_lines(tmp_path / 'a.jsonl', rows))


def test_doubtful_boxes_are_read_once_their_convention_is_stated(tmp_path):
    Image.new('L', (400, 400)).save(tmp_path / 'a.jpg')
    rows = [dict(image='a.jpg', text='logo', bbox=[n, n, 50, 50]) for n in range(10)]
    path = write_lines(tmp_path / 'a.jsonl', rows)
    with pytest.raises(InputError, match=r"box_units='percent'.*box_units='pixels'"):
        GroundingDataset(path)
    for box_format, is_warned in ((None, True), ('xywh', False)):
        notes = GroundingDataset(path, box_format=box_format, box_units='pixels').notes
        assert any('could also be two corners' in note for note in notes) == is_warned


def test_transvgs_convention_is_stated_and_can_be_set(tmp_path):
    Image.new('L', (100, 100)).save(tmp_path / 'a.jpg')
    torch.save([('a.jpg', '', [10, 20, 30, 40], 'cup', [])], path := str(tmp_path / 'val.pth'))
    assumed, told = GroundingDataset(path), GroundingDataset(path, box_format='xyxy')
    assert assumed[0]['gt_bboxes'].tolist() == [[10, 20, 40, 60]]
    assert told[0]['gt_bboxes'].tolist() == [[10, 20, 30, 40]]
    assert '[x, y, width, height] in pixels' in assumed.notes[0]
    assert '[x1, y1, x2, y2] in pixels' in told.notes[0]


@pytest.mark.parametrize(
    'cell',
    ['[12, 40.5, 18, 15]', '(12, 40.5, 18, 15)', '[12.  40.5 18.  15. ]', '12,40.5,18,15',
     '12 40.5 18 15', '[[12, 40.5, 18, 15]]', '[np.int64(12), np.float32(40.5), 18, 15]'],
)  # fmt: skip
def test_a_box_written_as_text(tmp_path, cell):
    Image.new('L', (100, 100)).save(tmp_path / 'a.jpg')
    rows = [dict(image='a.jpg', text='cup', bbox=cell)]
    for path in (write_lines(tmp_path / 'a.jsonl', rows), write_csv(tmp_path / 'a.csv', rows)):
        assert GroundingDataset(str(path))[0]['gt_bboxes'].tolist() == [[12, 40.5, 30, 55.5]]


def test_settings_at_the_top_of_a_config_reach_every_data_set(tmp_path):
    mine = tmp_path / 'mine.py'
    mine.write_text("_base_ = 'vlc_mm::vlc/vlc_siglip_grounding.py'\nbox_format = 'xyxy'\n")
    config = apis.load_config(mine, dict(box_units='percent'))
    for stage in ('train', 'val', 'test'):
        dataset = config[f'{stage}_dataloader'].dataset
        assert (dataset.box_format, dataset.box_units) == ('xyxy', 'percent')
    with pytest.raises(InputError, match='box_format is for grounding data'):
        apis.load_config('vlc_mm::vlc/vlc_small_pretrain.py', dict(box_format='xyxy'))


@pytest.mark.parametrize(
    'setting',
    [dict(box_format='yolo'), dict(box_units='px'), dict(negatives=-1), dict(negatives=0.5),
     dict(min_area=2)],
)  # fmt: skip
def test_wrong_settings_are_named(setting):
    with pytest.raises(InputError, match=f'^{next(iter(setting))} is '):
        GroundingDataset('a.jsonl', **setting)


def test_a_setting_that_would_do_nothing_is_refused():
    with pytest.raises(InputError, match='does not use box_format'):
        MMDetGrounding(dict(), box_format='xyxy')
