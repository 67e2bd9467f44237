import json
import pickle
import re
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from scipy.spatial import ConvexHull
from torchvision.ops import box_iou

from tests.browser import opened_page
from tests.evaluation.predictions import draw_captions, draw_categories, draw_expressions, predicted
from vlc_mm.analysis.report import write_report
from vlc_mm.cli import main
from vlc_mm.errors import InputError
from vlc_mm.evaluation import DumpPredictions, GroundingMetric
from vlc_mm.evaluation.breakdown import compute_breakdowns, compute_scores, group_by_split
from vlc_mm.evaluation.masks import (
    decode_segmentation,
    encode_mask,
    measure_convexity,
    measure_overlap,
    to_checked_rle,
)
from vlc_mm.evaluation.saved_run import read_saved_run
from vlc_mm.evaluation.verdicts import find_worst_errors, judge_predictions
from vlc_mm.text.nouns import load_parser

SIZE = (60, 100)
WHOLE = encode_mask(np.ones(SIZE))
INSTANCES = dict(pred_instance_bboxes=[[0, 0, 9, 9]], pred_instance_scores=[0.5], min_score=0.5)
PHRASES = dict(phrase_spans=[[0, 3]], phrase_bboxes=[[0, 0, 9, 9]])
PHOTO = 'aria-label="Photo">\\s*<image'


def record(**fields):
    boxes = dict(gt_bboxes=[[10, 10, 50, 40]], pred_bboxes=[[60, 20, 90, 50]])
    plain = dict(text='the cat', img_path='absent.png', ori_shape=SIZE, split='val')
    return {**boxes, **plain, 'pred_affinity': [[0, 0], [0, 1]], **fields}


def save_records(folder, records, name='run.json'):
    (folder / name).write_text(json.dumps(records))
    return folder / name


def render(folder, records, name='run.json', **options):
    write_report(
        save_records(folder, records, name), folder / 'out.html', parser='rules', **options
    )
    return (folder / 'out.html').read_text('utf-8')


def reference_convexity(mask):
    pixels = np.argwhere(np.ones_like(mask))
    # The tiny squares give a line or a point a hull too.
    corners = np.argwhere(mask)[:, None] + 1e-6 * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    sides = ConvexHull(corners.reshape(-1, 2)).equations
    return mask.sum() / (pixels @ sides[:, :2].T + sides[:, 2] <= 0).all(axis=1).sum()


@pytest.fixture(scope='module')
def samples():
    """What a model's test hands to its metrics, with each text's true `chunks` and `head`."""
    random, made = np.random.default_rng(0), []
    for head in ['cat'] * 40 + ['dog'] * 30 + ['cow'] * 9 + ['fox'] * 2 + ['yak', None, None]:
        chunks = int(random.integers(1, 8)) if head else 0
        left, top, width, height = random.uniform([0, 0, 4, 4], [20, 10, 80, 50]).tolist()
        truth = np.array([[left, top, left + width, top + height]], np.float32)
        polygon = (random.random((5, 2)) * SIZE[::-1]).ravel().tolist()
        mask = decode_segmentation([polygon], SIZE, '')
        sample = record(
            text=f'the {head}' + ' by a tree' * (chunks - 1) if head else 'far left',
            split=str(random.choice(['val', 'testA'])),
            gt_bboxes=truth,
            pred_bboxes=torch.tensor(truth + random.normal(0, 4, 4)).float(),
            pred_masks=torch.tensor(np.roll(mask, random.integers(9), axis=1)[None]),
            segmentation=[None, [polygon], encode_mask(mask)][len(made) % 3],
        )
        made.append({**sample, 'chunks': chunks, 'head': head})
    return made


def dump_samples(samples, path):
    dump = DumpPredictions(str(path))
    dump.process(None, samples)
    dump.evaluate(len(samples))
    return path


@pytest.mark.parametrize('suffix', ['json', 'pkl', 'yaml'])
def test_scores_equal_the_tests_own(samples, tmp_path, suffix):
    halves = [torch.tensor([[10, 10, right, 40]]) for right in (30.0, 29.99)]
    truth = np.array([[10, 10, 50, 40]])
    samples = samples + [record(pred_bboxes=box, gt_bboxes=truth) for box in halves]
    assert_scores_equal(samples, tmp_path / f'run.{suffix}')


def assert_scores_equal(samples, path):
    metric = GroundingMetric()
    metric.process(None, samples)
    expected = metric.evaluate(len(samples))
    expected.pop('min_score', None)
    run = read_saved_run(dump_samples(samples, path))
    ours = compute_scores(run)
    for split, rows in group_by_split(run).items():
        ours |= {f'{split}/{name}': score for name, score in compute_scores(run, rows).items()}
    assert ours == pytest.approx(expected, abs=1e-6)
    return run, ours


@pytest.mark.parametrize('suffix', ['json', 'pkl', 'yaml'])
def test_scores_of_any_number_of_boxes_equal_the_tests_own(tmp_path, suffix):
    samples = draw_expressions(30, split='val') + draw_categories(6, split='instances')
    run, scores = assert_scores_equal(
        samples + draw_captions(3, split='captions'), tmp_path / f'run.{suffix}'
    )
    assert {'f1', 'ap', 'presence_auc', 'phrase_recall_1', 'box_accuracy'} <= scores.keys()
    breakdowns = compute_breakdowns(run, judge_predictions(run), load_parser('rules'))
    assert breakdowns['objects'].overall == pytest.approx(scores['f1'])
    assert breakdowns['objects'].bins[0].mean == pytest.approx(scores['no_target_accuracy'])
    assert breakdowns['area'].overall == pytest.approx(scores['box_accuracy'])


def test_only_a_rightly_empty_answer_is_saved_without_its_map(tmp_path):
    box = [0, 0, 50, 50]
    maps = dict(pred_affinity=torch.eye(2), pred_masks=torch.ones(1, *SIZE))
    cases = [([], 0.1), ([], 0.9), ([box], 0.1)]
    samples = [predicted(truths, [[*box, score]], **maps) for truths, score in cases]
    saved = json.loads(dump_samples(samples, tmp_path / 'run.json').read_text())
    assert [len(each.keys() & maps.keys()) for each in saved] == [0, 2, 2]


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


def holds(label, value, whole):
    """Whether a bin, as a reader would take its label, holds `value`."""
    edges = [float(number) for number in re.findall(r'[\d.]+', label)] or [0]
    if label[0] == '<':
        return value < edges[0]
    if label[0] == '≥' or label[-1] == '+':
        return value >= edges[0]
    return edges[0] <= value < edges[-1] + whole


def test_bins_equal_a_plain_recomputation(samples, tmp_path):
    heads = Counter(sample['head'] for sample in samples if sample['head'])
    pairs = dict(chunks=[], heads=[], area=[], convexity=[])
    for sample in samples:
        left, top, right, bottom = sample['gt_bboxes'][0]
        hit = float(box_iou(sample['pred_bboxes'], torch.tensor(sample['gt_bboxes']))) >= 0.5
        pairs['chunks'].append((sample['chunks'], hit))
        pairs['heads'].append((heads[sample['head']], hit))
        pairs['area'].append(((right - left) * (bottom - top) / 60, hit))
        if sample['segmentation']:
            truth = decode_segmentation(sample['segmentation'], SIZE, '')
            mask = sample['pred_masks'][0].numpy()
            iou = (truth & mask).sum() / (truth | mask).sum()
            pairs['convexity'].append((reference_convexity(truth), iou))
    run = read_saved_run(dump_samples(samples, tmp_path / 'run.json'))
    breakdowns = compute_breakdowns(run, judge_predictions(run), load_parser('rules'))
    for name, expected in pairs.items():
        bins, whole = breakdowns[name].bins, name in ('chunks', 'heads')
        assert len(bins) > 4 and sum(each.count for each in bins) == len(expected)
        assert breakdowns[name].overall == pytest.approx(np.mean([value for _, value in expected]))
        for each in bins:
            values = [value for key, value in expected if holds(each.label, key, whole)]
            assert each.count == len(values)
            assert each.mean == (pytest.approx(np.mean(values)) if values else None)


def square(left, top, side):
    return [left, top, left + side, top, left + side, top + side, left, top + side]


def disc(radius):
    return np.hypot(*np.mgrid[-100:100, -100:100]) <= radius


@pytest.mark.parametrize(
    ('mask', 'convexity'),
    [
        ([square(20, 30, 90)], 1),
        ([[10, 10, 190, 50, 60, 180]], 1),
        ([[0, 0, 100, 0, 100, 100, 200, 100, 200, 200, 0, 200]], 3 / 3.5),
        ([square(0, 0, 50), square(150, 0, 50)], 1 / 2),
        ([square(0, 0, 50), square(0, 0, 50)], 1),
        (encode_mask(disc(4)), 1),
        (encode_mask(disc(90) & ~disc(45)), 3 / 4),
        (dict(size=[200, 200], counts=[0, 10_000, 20_000, 10_000]), 1 / 2),
        (encode_mask(disc(-1)), np.nan),
    ],
)
def test_convexity_of_known_shapes(mask, convexity):
    measured = measure_convexity(to_checked_rle(mask, (200, 200)))
    assert measured == pytest.approx(convexity, abs=0.005, nan_ok=True)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)), st.integers(0, 30))
def test_encoded_masks_measure_as_bitmaps_do(mask, shift):
    other = ~np.roll(mask, shift)
    first, second = (to_checked_rle(encode_mask(each), mask.shape) for each in (mask, other))
    expected = (mask & other).sum(), (mask | other).sum()
    assert measure_overlap(first, first) == (mask.sum(), mask.sum())
    assert measure_overlap(first, second) == measure_overlap(second, first) == expected
    if mask.any():
        assert measure_convexity(first) == pytest.approx(reference_convexity(mask))


@given(st.lists(st.integers(0, 6), max_size=40), st.lists(st.integers(0, 6), max_size=40))
def test_empty_runs_do_not_change_a_mask(first_ends, second_ends):
    rles, bitmaps = [], []
    for ends in (first_ends, second_ends):
        counts = np.diff([0, *sorted(ends), 6])
        rles.append(to_checked_rle(dict(size=[2, 3], counts=counts.tolist()), (2, 3)))
        bitmaps.append(np.repeat(np.arange(len(counts)) % 2 == 1, counts))
    assert measure_overlap(*rles) == (np.all(bitmaps, 0).sum(), np.any(bitmaps, 0).sum())


def test_huge_runs_fit_in_the_string_that_pycocotools_allocates():
    size, counts = (10_000, 10_000), [17_000_000] * 3 + [49_000_000]
    rle = to_checked_rle(dict(size=size, counts=counts), size)
    assert measure_overlap(rle, rle) == (66_000_000, 66_000_000)
    # It allocates six bytes for each count, and none for the terminator.
    num_counts = sum(byte - ord('0') < 32 for byte in rle['counts'])
    assert len(rle['counts']) < 6 * num_counts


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


@pytest.mark.slow
def test_in_a_browser_text_stays_text_and_nothing_is_fetched(tmp_path, caplog):
    texts = [
        '</bdi></svg><script>document.title = "ran"</script>',
        '"><img src=absent.png onerror="document.title = 1">',
        '{{ 7 * 7 }} $x^2$ &amp; <!--',
        '\u202eהכלב الأحمر 🐕',
        'half \ud83d a\x00pair',
    ]
    shown = [*texts[:-1], 'half \ufffd a\ufffdpair']
    Image.new('RGB', SIZE[::-1], 'blue').save(photo := tmp_path / '<b>&"$.png')
    rows = [record(text=text, split=text, img_path=text) for text in texts]
    rows[0].update(img_path=str(photo), segmentation=WHOLE, pred_masks=[WHOLE])
    render(tmp_path, [*rows, record(pred_bboxes=rows[0]['gt_bboxes'])], '<i>&amp;.json')
    assert f'warning: {shown[-1]} does not exist.' in caplog.messages
    with opened_page() as page:
        requests = []
        page.on('request', lambda request: requests.append(request.url))
        page.goto(url := (tmp_path / 'out.html').as_uri())
        assert page.title() == 'Grounding report: <i>&amp;.json'
        assert page.locator('.phrase').all_text_contents() == shown
        assert page.locator('#splits tbody th').all_text_contents() == [*shown, 'val']
        assert page.locator('.file').first.text_content() == photo.name
        assert page.locator('script, img, bdi *').count() == 0
        overall = page.locator('#splits tfoot td').all_text_contents()
        assert overall == ['6', '0.1667', '1.0000', '1.0000']
        bar, line = (page.locator(f'#area .{kind}').bounding_box() for kind in ('bar', 'overall'))
        assert bar['y'] == pytest.approx(line['y'], abs=1)

        frame = page.locator('figure image').first.bounding_box()
        scale = frame['width'] / SIZE[1]
        for kind, expected in (('true', [10, 10, 40, 30]), ('predicted', [60, 20, 30, 30])):
            box = page.locator(f'figure .{kind}').first.evaluate('e => e.getBoundingClientRect()')
            box.update(x=box['x'] - frame['x'], y=box['y'] - frame['y'])
            place = [box[key] / scale for key in ('x', 'y', 'width', 'height')]
            assert place == pytest.approx(expected, abs=1)
        photo, heat = (
            cv2.imdecode(np.frombuffer(each.screenshot(), np.uint8), cv2.IMREAD_COLOR)
            for each in page.locator('figure image').all()[:2]
        )
        assert photo[8, 8].tolist() == pytest.approx([255, 0, 0], abs=9)
        assert heat[-8, -8].mean() > 150 > 30 > heat[8, -8].mean()
        assert [each for each in requests if not each.startswith('data:')] == [url]
        assert page.blocked == page.errors == []

        # Were markup ever to get through, the policy would still stop it.
        page.evaluate("""() => document.body.append(
            Object.assign(document.createElement('script'), {text: 'window.ran = true'}))""")
        assert page.evaluate('window.ran') is None
        assert 'Content Security Policy' in page.errors[0]
