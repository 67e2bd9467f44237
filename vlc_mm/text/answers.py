"""Normalize and score VQA answers exactly as the official evaluation does, quirks included."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_ARTICLES = ('a', 'an', 'the')
_NUMBERS = ('zero', 'one', 'two', 'three', 'four', 'five', 'six', 'seven', 'eight', 'nine', 'ten')
_CONTRACTIONS = (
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
# A word that lacks one apostrophe gets it back.
_REPLACEMENTS = {
    word[:index] + word[index + 1 :]: word
    for word in _CONTRACTIONS.split()
    for index, letter in enumerate(word)
    if letter == "'"
}
_REPLACEMENTS["somebody'd"] = 'somebodyd'  # This entry of the official table is reversed.
_REPLACEMENTS.update({word: str(number) for number, word in enumerate(_NUMBERS)}, none='0')
_MAX_PERIODS = 32  # The official code passes re.UNICODE, which is 32, as the count of `re.sub`.


def _clean_whitespace(answer: str) -> str:
    return re.sub('[\n\t]', ' ', answer).strip()


@lru_cache(1 << 17)
def normalise_answer(answer: str) -> str:
    """Return an answer in the form in which VQA compares it.

    That is lower case, without most punctuation or articles, with the numbers up to ten as digits
    and with apostrophes restored: 'The two Dogs!' becomes '2 dogs'.
    """
    answer = _clean_whitespace(answer)
    has_thousands = re.search(r'\d,\d', answer)
    table = {
        ord(mark): '' if has_thousands or f'{mark} ' in answer or f' {mark}' in answer else ' '
        for mark in _PUNCTUATION
    }
    words = re.sub(r'\.(?!\d)', '', answer.translate(table), count=_MAX_PERIODS).lower().split()
    return ' '.join(_REPLACEMENTS.get(word, word) for word in words if word not in _ARTICLES)


def _score_votes(votes: int, annotators: int) -> float:
    """Return the mean of min(1, votes / 3) over all the ways to leave one annotator out."""
    if annotators <= 3:  # The formula could never give a full score.
        return float(votes > 0)
    return (votes * min(3, votes - 1) + (annotators - votes) * min(3, votes)) / 3 / annotators


def score_answer(prediction: str, answers: Sequence[str]) -> float:
    """Return the VQA accuracy, from 0 to 1, of a prediction against the annotators' answers."""
    prediction, *answers = [_clean_whitespace(text) for text in (prediction, *answers)]
    # Officially, nothing is normalised where all ten annotators agree.
    if len(set(answers)) > 1 or len(answers) != 10:
        prediction, *answers = [normalise_answer(text) for text in (prediction, *answers)]
    return _score_votes(answers.count(prediction), len(answers))


def compute_soft_targets(answers: Sequence[str]) -> dict[str, float]:
    """Map each of the annotators' normalized answers to the accuracy that it would earn."""
    counts = Counter(map(normalise_answer, answers))
    return {answer: _score_votes(count, len(answers)) for answer, count in counts.items()}
