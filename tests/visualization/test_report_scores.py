import json
import re
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.spatial import ConvexHull
from torchvision.ops import box_iou

from tests.evaluation.predictions import draw_captions, draw_categories, draw_expressions, predicted
from tests.visualization.reports import SIZE, dump_samples, record
from vlc_mm.evaluation import GroundingMetric
from vlc_mm.evaluation.breakdown import compute_breakdowns, compute_scores, group_by_split
from vlc_mm.evaluation.masks import (
    decode_segmentation,
    encode_mask,
    measure_convexity,
    measure_overlap,
    to_checked_rle,
)
from vlc_mm.evaluation.saved_run import read_saved_run
from vlc_mm.evaluation.verdicts import judge_predictions
from vlc_mm.text.nouns import load_parser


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
