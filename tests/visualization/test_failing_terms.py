import numpy as np
import pytest
from scipy.stats import fisher_exact

from tests.evaluation.predictions import predicted
from tests.visualization.reports import dump_samples
from vlc_mm.evaluation.failing_terms import Trial, find_failing_terms, list_trials
from vlc_mm.evaluation.saved_run import read_saved_run
from vlc_mm.evaluation.verdicts import judge_predictions


def trials_of(text, count, errors, images=None):
    return [Trial(text, f'{text} {n % (images or count)}', n < errors) for n in range(count)]


OTHERS = trials_of('the cat', 200, 20)


def test_counts_and_p_values_equal_a_plain_recomputation():
    trials = OTHERS + trials_of('The striped dog', 30, 20) + trials_of('a dog!', 20, 2)
    found = {each.term: each for each in find_failing_terms(trials)}
    assert list(found) == ['striped', 'dog']
    assert found['dog'][1:4] == (50, 22, 0.1) and found['dog'].example == 'a dog!'
    expected = fisher_exact([[22, 28], [20, 180]], alternative='greater')[1]
    assert found['dog'].p_value == pytest.approx(expected) and found['dog'].is_significant
    assert [each.term for each in find_failing_terms(trials, True)] == ['striped dog']


@pytest.mark.parametrize(
    'rare',
    [trials_of('the yak', 1, 1), trials_of('the yak', 2, 2), trials_of('the yak', 40, 40, 2)],
)
def test_failures_on_one_or_two_images_are_no_finding(rare):
    assert find_failing_terms(OTHERS + rare) == find_failing_terms(OTHERS + rare, True) == []


def test_the_texts_of_one_image_count_once():
    [few], [many] = (find_failing_terms(OTHERS + trials_of('the yak', n, n, 3)) for n in (3, 30))
    assert few.p_value == many.p_value and (few.errors, many.errors) == (3, 30)


def test_random_errors_seldom_give_a_significant_word():
    random, alarms, listed = np.random.default_rng(0), 0, 0
    for _ in range(20):
        texts = [' '.join(map(str, random.integers(150, size=4))) for _ in range(600)]
        trials = [Trial(text, str(n), random.random() < 0.3) for n, text in enumerate(texts)]
        found = find_failing_terms(trials)
        alarms, listed = alarms + any(each.is_significant for each in found), listed + len(found)
    assert alarms <= 2 and listed > 20


def test_whole_images_that_fail_at_random_seldom_give_one_either():
    random, alarms = np.random.default_rng(0), 0
    for _ in range(40):
        failed = random.random(200) < 0.3
        trials = [Trial('cat' if n < 6 else 'the cat', str(n), failed[n]) for n in range(200)] * 10
        alarms += any(each.is_significant for each in find_failing_terms(trials))
    assert alarms <= 2


def test_a_word_keeps_its_combining_marks():
    found = find_failing_terms(OTHERS + trials_of('लाल बिल्ली', 9, 9) + trials_of("-man's-", 9, 9))
    assert {each.term for each in found} == {'लाल', 'बिल्ली', "man's"}


@pytest.mark.parametrize(
    'trials', [[], trials_of('', 5, 5), OTHERS, trials_of('a', 9, 0) + OTHERS[50:]]
)
def test_a_run_with_nothing_to_compare_has_no_findings(trials):
    assert find_failing_terms(trials) == []


def test_each_phrase_of_a_caption_is_judged_alone_and_crowds_are_left_out(tmp_path):
    left, right = [0, 0, 50, 50], [100, 0, 150, 50]
    phrases = dict(phrase_spans=[[0, 5], [10, 14]], phrase_bboxes=[left, right])
    caption = predicted([], [[*left, 1]], text='a cat and dogs', **phrases)
    caption['pred_phrase_instances'] = [[[*left, 1]], [[*left, 0.9], [*right, 0.8]]]
    del caption['gt_bboxes']
    samples = [caption, predicted([], [[*left, 0.9]], crowd_bboxes=[left])]
    run = read_saved_run(dump_samples(samples, tmp_path / 'a.json'))
    trials = list_trials(run, judge_predictions(run))
    assert [(each.text, each.failed) for each in trials] == [('a cat', False), ('dogs', True)]
