"""Loads or builds the list of answers that a VQA head chooses among."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from vlc_mm.errors import InputError
from vlc_mm.files import open_text
from vlc_mm.text.answers import normalise_answer

STANDARD_COUNT = 3129  # The length of VQAv2's standard list.
_LAYOUTS = 'Give a JSON list, a JSON object of answers and their rows, or a .txt of one a line.'


def _read_file(path: Path) -> object:
    try:
        with open_text(path) as file:
            text = file.read()
        if path.suffix.lower() == '.json':
            return json.loads(text)
    except (OSError, ValueError) as error:
        raise InputError(f'The answer list {path} cannot be read ({error}). {_LAYOUTS}') from error
    # The standard list has one empty answer, so only the ends may lose blank lines.
    return [line.strip() for line in text.strip().splitlines()]


def load_answers(source: str | Path | Sequence[str]) -> list[str]:
    """Return a checked list of distinct answers, in the order of the head's rows.

    Args:
        source: The list itself, or a file: a JSON list, a JSON object from answer to row, or a
            text file with one answer on each line.

    Raises:
        InputError: If the list cannot be read, is empty, or has a gap, a repeat or a non-string.
    """
    name = str(source) if isinstance(source, str | Path) else 'model.answers'
    answers = _read_file(Path(source).expanduser()) if isinstance(source, str | Path) else source
    if isinstance(answers, dict):
        by_row = {row: answer for answer, row in answers.items() if isinstance(row, int | float)}
        if absent := [row for row in range(len(answers)) if row not in by_row]:
            raise InputError(f'{name} has no answer for row {absent[0]}. {_LAYOUTS}')
        answers = [by_row[row] for row in range(len(answers))]
    if not isinstance(answers, list | tuple) or not answers:
        raise InputError(f'{name} holds no list of answers. {_LAYOUTS}')
    for row, answer in enumerate(answers):
        if not isinstance(answer, str):
            raise InputError(f'{name} has {answer!r}, not a string, for row {row}. {_LAYOUTS}')
    [(commonest, count)] = Counter(answers).most_common(1)
    if count > 1:
        raise InputError(f'{name} lists {commonest!r} {count} times. Keep one.')
    return list(answers)


def group_spellings(counts: Counter[str]) -> dict[str, Counter[str]]:
    """Group the counts of raw answers by the normalized answer that each one is a spelling of."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for answer, count in counts.items():
        groups[normalise_answer(answer)][answer] = count
    return groups


def select_common_answers(counts: Counter[str], max_answers: int) -> list[str]:
    """Return the most common answers, counting all the spellings of one answer together.

    Each is given in its most common spelling, and in order of first appearance, as in VQAv2's list.
    """
    groups = group_spellings(counts).values()
    totals = Counter({group.most_common(1)[0][0]: group.total() for group in groups})
    kept = {answer for answer, _ in totals.most_common(max_answers)}
    return [answer for answer in totals if answer in kept]
