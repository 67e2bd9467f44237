"""Find the words and phrases on which a grounding model fails more often than on other texts."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from mmdet.evaluation.functional import bbox_overlaps

from vlc_mm.evaluation.saved_run import SavedRun
from vlc_mm.evaluation.verdicts import Verdict
from vlc_mm.text.words import split_words

MIN_FAILED_IMAGES = 3
SIGNIFICANCE = 0.05
_MAX_TERMS = 10
# Without this, "red car" and "the red car" would both be listed.
_OUTER_ARTICLE = re.compile('^(?:a|an|the) | (?:a|an|the)$')


class Trial(NamedTuple):
    """One text that the model was asked to find in one image."""

    text: str
    image: str
    failed: bool


class FailingTerm(NamedTuple):
    """A word or phrase whose texts have a higher error rate than the other texts.

    Attributes:
        term: The word or phrase, in lower case.
        texts: The number of texts that contain it.
        errors: How many of those texts the model got wrong.
        other_rate: The error rate of the texts that do not contain it.
        p_value: From a one-sided Fisher's exact test, in which each image counts once on each side.
        is_significant: Whether it passes the Benjamini-Hochberg correction for testing many terms.
        example: The shortest text with the term that the model got wrong.
    """

    term: str
    texts: int
    errors: int
    other_rate: float
    p_value: float
    is_significant: bool
    example: str


def list_trials(run: SavedRun, verdicts: Sequence[Verdict]) -> Iterator[Trial]:
    """Yield each scored text. A caption in which only phrases have boxes yields each phrase."""
    for row, (text, image) in enumerate(zip(run.texts, run.image_paths, strict=True)):
        instances = run.instances[row]
        if run.num_boxes[row] < 0:
            for (start, end), gt_boxes, boxes in run.phrases[row]:
                iou = bbox_overlaps(boxes[:1], gt_boxes).max(initial=0)
                yield Trial(text[start:end], image, bool(iou < 0.5))
        elif instances is None or not instances.is_only_crowd:
            yield Trial(text, image, verdicts[row].error is not None)


def _find_terms(text: str, as_phrases: bool) -> set[str]:
    """Return a text's words, or else its runs of two or three words and the whole text."""
    words = split_words(text.lower(), joiners="'\u2019-")
    if not as_phrases:
        return set(words)
    runs = [words[start : start + length] for length in (2, 3) for start in range(len(words))]
    phrases = (_OUTER_ARTICLE.sub('', ' '.join(run)) for run in [*runs, words])
    return {phrase for phrase in phrases if ' ' in phrase}


class _ImageCounts:
    """Counts errors by image, because the texts about one image tend to fail together.

    An image counts once, and its error is the error rate of its texts.
    """

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.texts = Counter(trial.image for trial in trials)
        self.errors = Counter(trial.image for trial in trials if trial.failed)
        self.error_sum = sum(count / self.texts[image] for image, count in self.errors.items())

    def count_without(self, part: '_ImageCounts') -> tuple[int, float]:
        """Return the number of images and their summed error, once `part`'s texts are removed."""
        images, error_sum = len(self.texts), self.error_sum
        for image, removed in part.texts.items():
            error_sum -= self.errors[image] / self.texts[image]
            if remaining := self.texts[image] - removed:
                error_sum += (self.errors[image] - part.errors[image]) / remaining
            else:
                images -= 1
        return images, error_sum


def _make_table(with_term: _ImageCounts, everything: _ImageCounts) -> tuple[int, int, int, int]:
    """Return the arguments of `hypergeom.sf` for Fisher's test, rounded against a finding."""
    images, failed = len(with_term.texts), math.floor(with_term.error_sum + 1e-9)
    other_images, other_error_sum = everything.count_without(with_term)
    return failed - 1, images + other_images, failed + math.ceil(other_error_sum - 1e-9), images


def find_failing_terms(trials: Sequence[Trial], as_phrases: bool = False) -> list[FailingTerm]:
    """Return up to ten terms whose texts fail more often than the rest, strongest evidence first.

    A term must fail on at least three images, with a p-value below 0.05. Of several phrases that
    occur in exactly the same texts, only the longest is listed.

    Args:
        trials: The texts, and whether the model got each wrong.
        as_phrases: Test whole texts and runs of two or three words, instead of single words.
    """
    from scipy.stats import hypergeom

    find_terms, rows_by_term = cache(_find_terms), defaultdict(list)
    for row, trial in enumerate(trials):
        for term in find_terms(trial.text, as_phrases):
            rows_by_term[term].append(row)
    groups: dict[object, tuple[str, list[int]]] = {}
    for term, rows in sorted(rows_by_term.items(), key=lambda item: (-len(item[0]), item[0])):
        if MIN_FAILED_IMAGES <= len(rows) < len(trials):
            groups.setdefault(tuple(rows) if as_phrases else term, (term, rows))

    all_errors, terms, tables = sum(trial.failed for trial in trials), [], []
    everything = _ImageCounts(trials)
    for term, rows in groups.values():
        own = [trials[row] for row in rows]
        failures = [trial for trial in own if trial.failed]
        others, other_errors = len(trials) - len(own), all_errors - len(failures)
        terms.append((term, len(own), failures, other_errors / others))
        tables.append(_make_table(_ImageCounts(own), everything))
    if not terms:
        return []
    p_values = hypergeom.sf(*np.transpose(tables))
    order = np.argsort(p_values, kind='stable')
    passes = p_values[order] <= SIGNIFICANCE * np.arange(1, len(order) + 1) / len(order)
    cutoff = p_values[order][passes].max(initial=-1)

    found = []
    for index in order[p_values[order] < SIGNIFICANCE]:
        (term, count, failures, other_rate), p_value = terms[index], float(p_values[index])
        is_worse = len(failures) / count > other_rate
        if is_worse and len({trial.image for trial in failures}) >= MIN_FAILED_IMAGES:
            example = min((trial.text for trial in failures), key=len)
            evidence = p_value, bool(p_value <= cutoff)
            found.append(FailingTerm(term, count, len(failures), other_rate, *evidence, example))
    return found[:_MAX_TERMS]
