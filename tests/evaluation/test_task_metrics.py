"""Each benchmark's scores, against values worked out from its definition."""

import json
from itertools import product
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmpretrain.evaluation.metrics import vqa as mmpretrain_vqa

from vlc_mm import InputError
from vlc_mm.evaluation import (
    AOKVQAMetric,
    KiloGramMetric,
    NLVRMetric,
    RetrievalMetric,
    VQAMetric,
    WinogroundMetric,
)
from vlc_mm.ops.ranking import Rankings, Shortlist
from vlc_mm.text.answers import compute_soft_targets, normalise_answer, score_answer


def score(metric, samples):
    metric.process(None, samples)
    return metric.evaluate(len(samples))


@pytest.mark.parametrize(('agreeing', 'credit'), enumerate([0, 0.3, 0.6, 0.9, 1, 1]))
def test_vqa_credit_is_the_mean_over_sets_of_nine(agreeing, credit):
    answers = ['cat'] * agreeing + [f'other {n}' for n in range(10 - agreeing)]
    nines = [answers[:left] + answers[left + 1 :] for left in range(10)]
    assert fmean(min(1, nine.count('cat') / 3) for nine in nines) == pytest.approx(credit)
    assert score_answer('The Cat.', answers) == pytest.approx(credit)
    assert compute_soft_targets(answers).get('cat', 0) == pytest.approx(credit)


def test_unanimous_answers_are_compared_as_they_stand():
    assert score_answer('two', ['2'] * 10) == 0
    assert score_answer('two', ['2'] * 9 + ['3']) == score_answer(' 2\n', ['2'] * 10) == 1
    assert score_answer('two', ['2']) == 1


def normalise_with_mmpretrain(answer):
    return mmpretrain_vqa._process_digit_article(
        mmpretrain_vqa._process_punctuation(answer.strip())
    )


@pytest.mark.slow
@given(st.lists(st.sampled_from([*".,-/?' :", 'a', 'The', 'Two', 'none', '1', '0', 'dont', 'x'])))
def test_normalisation_equals_mmpretrains(pieces):
    assert normalise_answer(''.join(pieces)) == normalise_with_mmpretrain(''.join(pieces))


def test_normalisation_of_real_answers(real_data):
    notes = json.loads((real_data / 'vqa-mini/train_annotations.json').read_text())['annotations']
    answers = [answer['answer'] for note in notes for answer in note['answers']]
    answers += json.loads((real_data / 'vqa-mini/ans2label.json').read_text())
    assert [*map(normalise_answer, answers)] == [*map(normalise_with_mmpretrain, answers)]


def test_vqa_by_type_and_its_submission(tmp_path):
    split = ['yes'] * 5 + ['no'] * 5
    rows = [
        ('yes', split, 'yes/no'),
        ('no', ['yes'] * 8 + ['no'] * 2, 'yes/no'),
        ('three', ['3'] + ['4'] * 9, 'number'),
        ('red', ['blue'] * 10, 'other'),
    ]
    samples = [
        dict(question_id=10 + n, pred_answer=p, gt_answer=g, answer_type=t)
        for n, (p, g, t) in enumerate(rows)
    ]
    samples.append(dict(question_id=7, pred_answer='unscored'))
    assert score(VQAMetric(str(tmp_path / 'a.json')), samples) == pytest.approx(
        dict(accuracy=1.9 / 4, yes_no_accuracy=0.8, number_accuracy=0.3, other_accuracy=0)
    )
    written = json.loads((tmp_path / 'a.json').read_text())
    assert written == [dict(question_id=s['question_id'], answer=s['pred_answer']) for s in samples]


def test_aokvqa(tmp_path):
    given = ['bag'] * 4 + ['sack'] * 2 + ['purse'] * 4
    rows = [('bag', 0, False), ('sack', 3, False), ('Bag', 1, False), ('bag', 2, True)]
    shared = dict(choices=['x', 'y', 'z', 'x'], gt_choice=0, gt_answer=given)
    samples = [
        dict(shared, question_id=f'q{n}', pred_answer=a, pred_choice=c, difficult=d)
        for n, (a, c, d) in enumerate(rows)
    ]
    assert score(AOKVQAMetric(str(tmp_path / 'a.json')), samples) == pytest.approx(
        dict(choice_accuracy=2 / 4, direct_accuracy=(1 + 2 / 3 + 0) / 3)
    )
    written = json.loads((tmp_path / 'a.json').read_text())
    assert (len(written), written['q2']) == (4, dict(multiple_choice='y', direct_answer='Bag'))
    own = dict(pred_answer='bag', gt_answer=['A Bag'])
    assert score(AOKVQAMetric(), [own]) == dict(direct_accuracy=1)


def test_nlvr2(tmp_path):
    rows = {'1-0-0': (1, 1), '1-1-0': (0, 0), '1-0-1': (1, 1), '1-1-1': (1, 0), '2-0-0': (0, 0)}
    samples = [
        dict(identifier=f'dev-{name}', pred_label=torch.tensor([p]), gt_label=torch.tensor([g]))
        for name, (p, g) in rows.items()
    ]
    metric = NLVRMetric(str(tmp_path / 'a.csv'))
    assert score(metric, samples) == pytest.approx(dict(accuracy=4 / 5, consistency=2 / 3))
    assert (tmp_path / 'a.csv').read_text().split()[:2] == ['dev-1-0-0,True', 'dev-1-1-0,False']


@pytest.mark.parametrize('metric', [VQAMetric, AOKVQAMetric, NLVRMetric])
def test_no_labels_and_no_submission(metric):
    with pytest.raises(InputError, match=r'a\.jpg has no label.*test_evaluator\.submission='):
        metric().process(None, [dict(img_path='a.jpg', pred_answer='x', pred_label=1)])


def groups(*games):
    samples = [
        dict(group=group, subset=subset, place=index, pred_score=torch.tensor([float(value)]))
        for group, (subset, scores) in enumerate(games)
        for index, value in enumerate(scores)
    ]
    return samples[::-1]


def test_kilogram():
    won, lost, shared, flat = [2] + [1] * 9, [1] * 9 + [2], [2, 2] + [0] * 8, [0] * 10
    samples = groups(*(('whole+black', s) for s in (won, lost, shared)), ('part+color', flat))
    assert score(KiloGramMetric(), samples) == pytest.approx(
        dict(whole_black_accuracy=1.5 / 3, part_color_accuracy=0.1)
    )
    with pytest.raises(InputError, match='9 of its 10 pairs'):
        score(KiloGramMetric(), samples[1:])
    with pytest.raises(InputError, match='is nan'):
        score(KiloGramMetric(), groups(('a', [torch.nan] * 10)))


def test_winoground():
    # Scores of (caption 0, image 0), (0, 1), (1, 0), (1, 1).
    both, text_only, image_only, tie = [2, 1, 1, 2], [2, 3, 1, 4], [2, 1, 3, 4], [2, 2, 2, 3]
    samples = groups(('Object', both), ('Object', text_only), ('', image_only), ('', tie))
    assert score(WinogroundMetric(), samples) == {
        **dict(text_score=0.5, image_score=0.5, group_score=0.25),
        'object/text_score': 1,
        'object/image_score': 0.5,
        'object/group_score': 0.5,
    }
    # Over all orders of four distinct scores, chance is the published 25, 25 and 16.67.
    orders = [('', s) for s in product(range(4), repeat=4) if len(set(s)) == 4]
    assert [*score(WinogroundMetric(), groups(*orders)).values()] == [0.25, 0.25, 1 / 6]


@given(st.integers(1, 14), st.integers(1, 3), st.integers(1, 5), st.sampled_from([1, 3, 1000]))
def test_recall_equals_a_full_sort_with_ties_in_file_order(images, each, block, levels):
    torch.manual_seed(images * each)
    scores = torch.randint(levels, (images, images * each)).float()
    rankings = Rankings.empty(*scores.shape, 10)
    for rows in scores.split(block):
        rankings = rankings.add_images(rows)
    owned = torch.arange(images * each).view(images, each).tolist()
    samples = [
        dict(
            sample_idx=image,
            text_indices=own,
            pred_texts=rankings.texts[image].tolist(),
            pred_images=rankings.images[own].tolist(),
        )
        for image, own in enumerate(owned)
    ]
    recalls = score(RetrievalMetric(), samples)

    def rank(row, target):
        return sum(s > row[target] or (s == row[target] and i < target) for i, s in enumerate(row))

    texts = [min(rank(r, t) for t in own) for r, own in zip(scores.tolist(), owned, strict=True)]
    pictures = [rank(column, text // each) for text, column in enumerate(scores.T.tolist())]
    for k in (1, 5, 10):
        assert recalls[f'text_recall_{k}'] == pytest.approx(fmean(p < k for p in texts))
        assert recalls[f'image_recall_{k}'] == pytest.approx(fmean(p < k for p in pictures))


def test_a_shortlist_holds_the_nearest_of_both_sides():
    images, texts = torch.randn(30, 4), torch.randn(70, 4)
    similar, shortlist = images @ texts.T, Shortlist(images, texts, 5)
    by_row, by_column = (similar >= similar.topk(5, d).values.amin(d, True) for d in (1, 0))
    assert torch.equal(torch.stack([*map(shortlist.select_texts, range(30))]), by_row | by_column)
