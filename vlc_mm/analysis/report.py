"""Turns a grounding run's predictions into a page."""

import logging
import os
from pathlib import Path

from vlc_mm.errors import InputError
from vlc_mm.evaluation.breakdown import worst_errors
from vlc_mm.evaluation.saved_run import read_saved_run
from vlc_mm.files import atomic_write
from vlc_mm.text.nouns import load_parser
from vlc_mm.visualization.report.gallery import make_card
from vlc_mm.visualization.report.page import render_page, writable

_LOG = logging.getLogger(__name__)


def write_report(
    predictions: str | Path,
    out: str | Path = 'report.html',
    *,
    worst: int = 24,
    image_root: str | Path | None = None,
    parser: str | None = None,
) -> None:
    """Write one self-contained HTML file on the predictions that a grounding test saved.

    Args:
        worst: How many errors to show.
        image_root: The folder that the photos have moved to. One that is still not found is
            named in a warning and on the page.
        parser: A spaCy model's name or folder, or 'rules'. By default, en_core_web_sm where it
            is installed, and otherwise the rules.
    """
    source, root = Path(predictions), None if image_root is None else Path(image_root)
    if Path(out).suffix.lower() not in ('.html', '.htm'):
        raise InputError(f'Cannot write {out}. End its name with .html.')
    if worst < 0:
        raise InputError(f'The number of worst errors is {worst}. Give 0 or more.')
    if root and not os.path.isdir(root):
        raise InputError(f'The image root {root} is not a folder. Give the one with the photos.')
    run = read_saved_run(source)
    cards = [make_card(run, row, root) for row in worst_errors(run, worst)]
    page = render_page(source.name, run, load_parser(parser), cards)
    try:
        with atomic_write(out) as file:
            file.write(page.encode())
    except OSError as error:
        raise InputError(f'Cannot write {out} ({error.strerror}). Choose another path.') from error
    problems = dict.fromkeys(card.problem for card in cards if card.problem)
    for problem in problems:
        _LOG.warning('warning: %s', writable(problem))
    if problems:
        _LOG.warning('note: if the photos have moved, give their folder with --image-root.')
