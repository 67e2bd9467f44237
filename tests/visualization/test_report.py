import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vlc_mm.datasets.images as images
from tests.evaluation.predictions import predicted
from tests.visualization.reports import WHOLE, dump_samples, record, render, save_records
from vlc_mm.analysis.report import write_report
from vlc_mm.cli import main
from vlc_mm.errors import InputError
from vlc_mm.evaluation.masks import (
    encode_mask,
)
from vlc_mm.evaluation.saved_run import read_saved_run
from vlc_mm.evaluation.verdicts import find_worst_errors, judge_predictions

INSTANCES = dict(pred_instance_bboxes=[[0, 0, 9, 9]], pred_instance_scores=[0.5], min_score=0.5)
PHRASES = dict(phrase_spans=[[0, 3]], phrase_bboxes=[[0, 0, 9, 9]])
PHOTO = 'aria-label="Photo">\\s*<image'


def test_the_gallery_shows_each_kind_of_error_with_its_boxes(tmp_path):
    left, right, low = [0, 0, 50, 50], [100, 0, 150, 50], [0, 100, 50, 150]
    phrases = dict(phrase_spans=[[0, 5], [10, 14]], phrase_bboxes=[left, right])
    caption = predicted([], [[*left, 1]], text='a cat and dogs', **phrases)
    caption['pred_phrase_instances'] = [[[*left, 1]], [[*low, 0.9], [*right, 0.8]]]
    del caption['gt_bboxes']
    samples = [
        *[predicted([], [[*left, 0.99], [*low, 0.9]])] * 5,
        predicted([left, right], [[*left, 0.2]]),
        predicted([left, right], [[*left, 0.9], [*low, 0.8], [*right, 0.1]]),
        caption,
        predicted([left, right], [[*left, 0.9], [*right, 0.8], [*low, 0.1]]),
        predicted([], [[*left, 0.1]]),
        predicted([], [[*left, 0.9]], crowd_bboxes=[left]),
    ]
    records = json.loads(dump_samples(samples, tmp_path / 'a.json').read_text())
    page = render(tmp_path, records, worst=4)
    cards = {
        re.search('<b><bdi>(.*?)( ·|<)', card)[1]: (card.count('box true'), card.count('box pred'))
        for card in page.split('<figure>')[1:]
    }
    assert cards == {  # Each box is on the photo and on the heat map.
        'No target, but 2 found': (0, 4),
        'None of 2 found': (4, 0),
        '1 of 2 found, 1 wrong': (4, 4),
        '“dogs”: IoU 0.000': (2, 2),
    }
    assert '<b>8</b>Wrong answers' in page and 'Box accuracy' not in page
    assert '<b>0.5000</b>Phrase recall@1' in render(tmp_path, [records[7]])


def test_worst_errors_are_spread_over_photos(tmp_path):
    def error(photo, iou, score):
        box = [10, 10, 10 + 40 * iou, 40]
        return record(img_path=photo, pred_bboxes=[box], pred_score=[score])

    rows = [
        ('a', 0, 0.1),
        ('a', 0, 0.9),
        ('a', 0.1, 1),
        ('b', 0.4, 1),
        ('c', 0.5, 1),
        ('d', 0.2, 1),
    ]
    run = read_saved_run(save_records(tmp_path, [error(*row) for row in rows]))
    verdicts = judge_predictions(run)
    assert find_worst_errors(run, verdicts, 3) == [1, 5, 3]
    assert find_worst_errors(run, verdicts, 4) == [1, 0, 5, 3]
    assert find_worst_errors(run, verdicts, 99) == [1, 0, 2, 5, 3]


def test_the_page_does_not_grow_with_the_run(tmp_path):
    rows = [record(split=f'{n} ' + 'x' * 500, text='cat ' + 'x' * 2000) for n in range(1000)]
    page = render(tmp_path, rows, worst=2)
    assert len(page) < 100_000 and 'first 100 of 1,000 splits' in page
    assert 'no masks' in page and 'id="convexity"' not in page


def test_moved_photos_are_found_and_the_others_named(tmp_path, caplog):
    (root := tmp_path / 'moved' / 'val').mkdir(parents=True)
    for name, size in (('a', (100, 60)), ('halved', (50, 30)), ('cropped', (60, 60))):
        Image.new('RGB', size).save(root / f'{name}.png')
    for name in ('val/broken.png', 'a.png'):  # The second is a shorter match than val/a.png.
        (root.parent / name).write_text('no image')
    names = ('/old/val/a', 'C:\\old\\val\\halved', 'val/cropped', 'val/broken', 'val/gone')
    run = save_records(tmp_path, [record(img_path=f'{name}.png') for name in names])
    flags = ['--out', tmp_path / 'new/a.html', '--image-root', root.parent, '--parser', 'rules']
    assert main(['report', str(run), *map(str, flags)]) == 0
    page = (tmp_path / 'new/a.html').read_text('utf-8')
    assert (page.count('<figure>'), len(re.findall(PHOTO, page))) == (5, 2)
    for problem in ('cropped.png is 60 x 60', 'broken.png cannot be', 'gone.png does not exist'):
        assert problem in page and problem in caplog.text


@pytest.mark.parametrize('affinity', [None, [[1], [1, 2]], [[np.nan]], [[]], 'map'])
def test_an_error_is_shown_without_a_usable_map(tmp_path, affinity):
    assert 'No heat map' in render(tmp_path, [record(pred_affinity=affinity)])


@pytest.mark.parametrize(
    ('fields', 'message'),
    [
        (dict(pred_bboxes=None, pred_answer='yes'), 'no pred_bboxes.*another task'),
        (dict(gt_bboxes=[]), 'gt_bboxes does not hold'),
        (dict(pred_bboxes=[[0, 0, np.nan, 1]]), 'pred_bboxes does not hold'),
        (dict(gt_bboxes=[[0, 0, 9, 9]] * 2), 'no pred_instance_bboxes'),
        (dict(INSTANCES, pred_instance_scores=[1, 1]), 'pred_instance_scores does not hold 1 '),
        (dict(INSTANCES, min_score=None), 'min_score does not hold'),
        (dict(INSTANCES, crowd_bboxes=[[1]]), 'crowd_bboxes does not hold'),
        (dict(INSTANCES, category=[]), 'category is not'),
        (dict(PHRASES, pred_phrase_instances=[]), 'a list for each'),
        (dict(PHRASES, pred_phrase_instances=[[[0, 0, 9, 9]]]), 'does not hold N x 5'),
        (dict(ori_shape=[0, 5]), 'not a valid image size'),
        (dict(text=7), 'text is not a string'),
        (dict(segmentation=[[0, 0, 9, 9]]), 'three or more'),
        (dict(segmentation=[[0, 0, 9, 9, 1e12, 0]]), 'nowhere near'),
        (dict(segmentation='mask.png'), "not in COCO's form"),
        (dict(segmentation=encode_mask(np.ones((5, 5)))), r'size \[5, 5\]'),
        (dict(pred_masks=[{**WHOLE, 'counts': '05'}]), 'do not add up'),
        (dict(pred_masks=[{**WHOLE, 'counts': [2**62] * 4 + [6000]}]), 'do not add up'),
        (dict(pred_masks=[{**WHOLE, 'counts': WHOLE['counts'][:-1]}]), 'damaged'),
    ],
)
def test_a_damaged_record_is_named(tmp_path, fields, message):
    masks = dict(segmentation=WHOLE, pred_masks=[WHOLE])
    with pytest.raises(InputError, match=rf'run\.json, record 1: .*{message}.*--out'):
        render(tmp_path, [record(**masks), record(**{**masks, **fields})])


@pytest.mark.parametrize(
    ('name', 'content', 'message'),
    [
        ('a.json', b'', 'is empty'),
        ('a.json', b'[]', 'no predictions'),
        ('a.json', b'[{"text": ', 'not valid JSON'),
        ('a.json', b'{"box_accuracy": 1}', 'such as scores'),
        ('a.json', b'[3]', 'record 0'),
        ('a.yaml', b'', 'no predictions'),
        ('a.yaml', b'- !!python/object/apply:builtins.len [[]]', 'line 1 is not YAML of plain'),
        ('a.pkl', pickle.dumps([len]), 'could run code'),
        ('a.pkl', pickle.dumps([record()])[:40], 'cut short'),
        ('a.pth', b'', 'not a .json'),
    ],
    ids=lambda value: value if isinstance(value, str) else '',
)
def test_a_bad_file_leaves_the_last_report(tmp_path, capsys, name, content, message):
    (tmp_path / name).write_bytes(content)
    (out := tmp_path / 'out.html').write_text('last')
    assert main(['report', str(tmp_path / name), '--out', str(out)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert name in line and message in line and out.read_text() == 'last'


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(out='run.json'), 'End its name with .html'),
        (dict(out='run.json/a.html'), 'run.json/a.html cannot be written'),
        (dict(out='folder.html'), 'folder.html cannot be written'),
        (dict(worst=-1), 'Give 0 or more'),
        (dict(image_root='absent'), 'absent is not a folder'),
    ],
)
def test_bad_options_write_nothing(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    Path('folder.html').mkdir()
    with pytest.raises(InputError, match=message):
        write_report(save_records(tmp_path, [record()]), parser='rules', **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ['folder.html', 'run.json']


def test_a_large_photo_is_decoded_at_a_reduced_size(tmp_path, monkeypatch):
    sizes, convert = [], images.to_bgr_array
    monkeypatch.setattr(images, 'to_bgr_array', lambda im: sizes.append(im.size) or convert(im))
    Image.new('L', (4000, 3200)).save(photo := tmp_path / 'a.jpg')
    page = render(tmp_path, [record(img_path=str(photo), ori_shape=(3200, 4000))])
    assert sizes == [(1000, 800)] and re.search(PHOTO, page)
