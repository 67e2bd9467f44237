"""VQA's official normalisation and accuracy, quirks included."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = ('zero', 'one', 'two', 'three', 'four', 'five', 'six', 'seven', 'eight', 'nine', 'ten')
_CONTRACTED = (
    "ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't "
    "haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't "
    "mightn't've might've mustn't must've needn't not've o'clock oughtn't 'ow's'at shan't "
    "she'd've should've shouldn't shouldn't've somebody'd've somebody'll somebody's someone'd "
    "someone'd've someone'll someone's something'd something'd've something'll that's there'd "
    "there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've "
    "we've weren't what'll what're what's what've when's where'd where's where've who'd who'd've "
    "who'll who's who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'll "
    "y'all'd've you'd you'd've you'll you're you've"
)
# A word that lacks one apostrophe gets it back. One entry of the official table is reversed.
_SPELLINGS = {
    **{
        word[:at] + word[at + 1 :]: word
        for word in _CONTRACTED.split()
        for at, letter in enumerate(word)
        if letter == "'"
    },
    "somebody'd": 'somebodyd',
    **{word: str(number) for number, word in enumerate(_NUMBERS)},
    'none': '0',
}
_MOST_PERIODS = 32
_ENOUGH = 3


def _trimmed(answer: str) -> str:
    return re.sub('[\n\t]', ' ', answer).strip()


@lru_cache(1 << 17)
def normalise_answer(answer: str) -> str:
    answer = _trimmed(answer)
    has_thousands = re.search(r'\d,\d', answer)
    gaps = {
        ord(mark): '' if has_thousands or f'{mark} ' in answer or f' {mark}' in answer else ' '
        for mark in _MARKS
    }
    words = re.sub(r'\.(?!\d)', '', answer.translate(gaps), count=_MOST_PERIODS).lower().split()
    return ' '.join(_SPELLINGS.get(word, word) for word in words if word not in ('a', 'an', 'the'))


def _credit(agreeing: int, annotators: int) -> float:
    """The mean of min(1, agreeing / 3) over the ways to leave one annotator out."""
    if annotators <= _ENOUGH:  # The formula could never give full marks.
        return float(agreeing > 0)
    without_one = agreeing * min(_ENOUGH, agreeing - 1)
    return (without_one + (annotators - agreeing) * min(_ENOUGH, agreeing)) / _ENOUGH / annotators


def answer_accuracy(prediction: str, answers: Sequence[str]) -> float:
    prediction, answers = _trimmed(prediction), [*map(_trimmed, answers)]
    # Officially, nothing is normalised where all ten annotators agree.
    if len(set(answers)) > 1 or len(answers) != 10:
        prediction, answers = normalise_answer(prediction), [*map(normalise_answer, answers)]
    return _credit(answers.count(prediction), len(answers))


def soft_targets(answers: Sequence[str]) -> dict[str, float]:
    """The accuracy that each normalised answer would earn."""
    counts = Counter(map(normalise_answer, answers))
    return {answer: _credit(count, len(answers)) for answer, count in counts.items()}
