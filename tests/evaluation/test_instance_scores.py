import numpy as np
import pytest
import torch
from mmdet.evaluation.metrics import grefcoco_metric
from mmengine.logging import MessageHub
from scipy.stats import mannwhitneyu
from torchvision.ops import box_iou, generalized_box_iou

from tests.evaluation.predictions import (
    SIZE,
    draw_captions,
    draw_categories,
    draw_expressions,
    predicted,
    score_by_pycocotools,
    score_by_stock_flickr,
    score_by_stock_grefcoco,
    write_coco,
)
from vlc_mm.errors import InputError
from vlc_mm.evaluation import GroundingMetric, grounding
from vlc_mm.evaluation.masks import encode_mask

LEFT, RIGHT = [0, 0, 100, 100], [150, 0, 250, 100]


def score(samples, stage='test', **options):
    hub, metric = MessageHub.get_current_instance(), GroundingMetric(**options)
    metric.process(None, samples)
    hub.update_info('loop_stage', stage)
    try:
        return metric.evaluate(len(samples))
    finally:
        hub.pop_info('loop_stage')


def assert_has(scores, expected):
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-9)


def is_right(sample, min_score):
    """gRefCOCO's rule: every object is paired with a box by GIoU, and no box is left over."""
    boxes = sample['pred_instance_bboxes'][sample['pred_instance_scores'] >= min_score]
    if len(boxes) != len(sample['gt_bboxes']):
        return False
    overlaps = generalized_box_iou(boxes, torch.tensor(sample['gt_bboxes'])).numpy()
    rows, columns = set(), set()
    for (row, column), overlap in sorted(np.ndenumerate(overlaps), key=lambda item: -item[1]):
        if overlap >= 0.5 and row not in rows and column not in columns:
            rows.add(row)
            columns.add(column)
    return len(rows) == len(boxes)


def test_f1_follows_grefcocos_own_rule(tmp_path):
    samples = draw_expressions(300)
    f1 = np.mean([is_right(sample, 0.5) for sample in samples])
    stock = score_by_stock_grefcoco(samples, tmp_path)
    assert 0.3 < f1 < 0.7 and stock['f1'] < f1 - 0.1
    assert_has(score(samples), {**stock, 'f1': f1, 'min_score': 0.5})


@pytest.mark.parametrize('min_score', [0.3, 0.7])
def test_the_mmdet_protocol_equals_the_stock_metric(tmp_path, min_score):
    samples = draw_expressions(300, min_score=min_score)
    assert_has(score(samples, f1_protocol='mmdet'), score_by_stock_grefcoco(samples, tmp_path))


@pytest.mark.parametrize(
    ('truths', 'boxes', 'official', 'stock'),
    [
        ([LEFT], [LEFT], True, True),
        ([LEFT], [[0, 0, 50, 100]], True, True),
        ([LEFT], [LEFT, LEFT], False, False),
        ([LEFT, RIGHT], [LEFT, RIGHT], True, False),
        ([LEFT, RIGHT], [LEFT], False, True),
        ([LEFT], [[17, 17, 117, 117]], False, True),  # The IoU is 0.53, and the GIoU 0.48.
    ],
)
def test_where_the_stock_metric_differs(tmp_path, truths, boxes, official, stock):
    samples = [predicted(truths, [[*box, 0.9] for box in boxes]), predicted([], [[*LEFT, 0.9]])]
    assert score(samples)['f1'] == official / 2
    assert score_by_stock_grefcoco(samples, tmp_path)['f1'] == stock / 2


def test_mmdetection_is_left_as_it_was():
    before = dict(vars(grefcoco_metric))
    assert 'f1' in score(draw_expressions(9)) and vars(grefcoco_metric) == before


def test_ap_equals_pycocotools_whatever_the_threshold(tmp_path):
    samples = draw_categories(30, min_score=0.9)
    expected = score_by_pycocotools(samples, write_coco(samples, tmp_path / 'coco.json'))
    assert 0.1 < expected['ap'] < expected['ap50'] < 1
    assert_has(score(samples + draw_expressions(20)), expected)
    no_crowds = [{**sample, 'crowd_bboxes': []} for sample in samples]
    assert score(no_crowds)['ap50'] < expected['ap50'] - 0.02


def test_phrase_recall_equals_the_stock_metric():
    samples = draw_captions(60)
    expected = score_by_stock_flickr(samples)
    assert sorted(set(expected.values())) == list(expected.values())
    assert score(samples) == pytest.approx(expected)


def test_presence_auc_is_the_rank_statistic():
    samples = draw_expressions(200)
    tops = {True: [], False: []}
    for sample in samples:
        sample['pred_instance_scores'] = sample['pred_instance_scores'].round(decimals=1)  # Ties.
        tops[len(sample['gt_bboxes']) > 0].append(float(sample['pred_instance_scores'][0]))
    auc = mannwhitneyu(tops[True], tops[False]).statistic / len(tops[True]) / len(tops[False])
    assert_has(score(samples), {'presence_auc': auc})


def test_presence_auc_leaves_out_small_categories_and_mere_crowds():
    def category(truths, top_score, **fields):
        return predicted(truths, [[*LEFT, top_score]], category='cat', **fields)

    small, beside = [0, 0, 30, 30], [30, 0, 60, 30]  # Each covers 1.5% of the photo.
    samples = [
        category([], 0.5),
        category([], 0.99, crowd_bboxes=[LEFT]),
        category([small, beside], 0.9),
        category([small, small], 0.1),
        predicted([small], [[*LEFT, 0.9]]),
        predicted([small], [[*LEFT, 0.1]]),
    ]
    assert score(samples)['presence_auc'] == 2 / 4
    assert_has(score(samples, presence_min_area=0.02), {'presence_auc': 2 / 3})
    assert_has(score(samples[:2], 'val'), {'f1': 1, 'min_score': 0.75})


@pytest.mark.parametrize('protocol', ['official', 'mmdet'])
@pytest.mark.parametrize('decimals', [1, pytest.param(2, marks=pytest.mark.slow)])
def test_validation_chooses_the_threshold_with_the_best_f1(protocol, decimals):
    samples = draw_expressions(12, split='a') + draw_expressions(8, seed=decimals, split='b')
    for sample in samples:
        sample['pred_instance_scores'] = sample['pred_instance_scores'].round(decimals=decimals)

    def score_at(min_score):
        return score([{**each, 'min_score': min_score} for each in samples], f1_protocol=protocol)

    chosen = score(samples, 'val', f1_protocol=protocol)
    thresholds = {float(each) for sample in samples for each in sample['pred_instance_scores']}
    assert chosen['f1'] == max(score_at(each)['f1'] for each in thresholds - {0} | {1})
    assert chosen == score_at(chosen['min_score'])


def test_the_threshold_parts_scores_that_differ_in_the_last_bit():
    low = np.float32(0.5)
    high = np.nextafter(low, np.float32(1))
    samples = [predicted([], [[*LEFT, low]]), predicted([LEFT], [[*LEFT, high]])]
    assert_has(score(samples, 'val'), {'f1': 1, 'min_score': float(high)})


def test_a_split_gets_the_scores_that_its_texts_allow():
    splits = dict(one=[1], none=[0], several=[2, 3])
    groups = {name: draw_expressions(20, sizes, split=name) for name, sizes in splits.items()}
    scores = score([sample for group in groups.values() for sample in group])
    names = {name: {k.split('/')[1] for k in scores if k.startswith(f'{name}/')} for name in splits}
    assert names == dict(
        one={'box_accuracy', 'f1', 'target_accuracy'},
        none={'f1', 'no_target_accuracy'},
        several={'f1', 'target_accuracy'},
    )
    for name, group in groups.items():
        assert_has(scores, {f'{name}/f1': np.mean([is_right(each, 0.5) for each in group])})
    ious = [box_iou(each['pred_bboxes'], torch.tensor(each['gt_bboxes'])) for each in groups['one']]
    assert_has(scores, {'box_accuracy': np.mean([float(iou) >= 0.5 for iou in ious])})
    assert scores['no_target_accuracy'] == scores['none/no_target_accuracy'] == scores['none/f1']


def test_single_boxes_get_no_other_score():
    phrases = dict(phrase_spans=[[0, 2]], phrase_bboxes=[LEFT])
    sample = predicted([LEFT], [[*LEFT, 0.1]], **phrases, pred_phrase_instances=[[[*LEFT, 1]]])
    assert score([sample], 'val') == {'box_accuracy': 1}


def test_masks_cover_the_texts_with_a_target_and_gaps_are_named(monkeypatch):
    warnings = []
    monkeypatch.setattr(grounding, 'print_log', lambda text, **_: warnings.append(text))
    mask = np.zeros(SIZE, bool)
    mask[:100, :100] = mask[:100, 150:250] = True
    pred_masks = torch.tensor(mask & (np.arange(SIZE[1]) < 100))[None]
    samples = [
        predicted([LEFT, RIGHT], [[*LEFT, 1]], segmentation=encode_mask(mask)),
        predicted([], [[*LEFT, 1]], segmentation=encode_mask(mask & False)),
    ]
    samples = [{**sample, 'pred_masks': pred_masks} for sample in samples]
    assert_has(score(samples), {'mask_miou': 0.5, 'mask_ciou': 0.5})
    assert not warnings
    one_box = dict(gt_bboxes=np.array([LEFT]), pred_bboxes=torch.tensor([LEFT]))
    assert_has(score([*samples, one_box]), {'box_accuracy': 1, 'f1': 0})
    assert '1 of 2 expressions with a mask' in warnings[0] and 'leave out 1 of 3' in warnings[1]


@pytest.mark.parametrize(
    'options', [dict(presence_min_area=2), dict(presence_min_area='2%'), dict(f1_protocol='mmdt')]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        GroundingMetric(**options)
