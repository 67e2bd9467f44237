"""Turn a grounding test's saved predictions into an HTML page, for `vlc-mm report`."""

import logging
import os
from pathlib import Path

from vlc_mm.errors import InputError
from vlc_mm.evaluation.saved_run import read_saved_run
from vlc_mm.evaluation.verdicts import find_worst_errors, judge_predictions
from vlc_mm.files import check_output, write_output
from vlc_mm.text.nouns import load_parser
from vlc_mm.visualization.report.gallery import Card
from vlc_mm.visualization.report.page import render_page, replace_unprintable

_LOG = logging.getLogger(__name__)


def write_report(
    predictions: str | Path,
    out: str | Path = 'report.html',
    *,
    worst: int = 24,
    image_root: str | Path | None = None,
    parser: str | None = None,
) -> None:
    """Write one self-contained HTML page about the predictions that a grounding test saved.

    The page shows the scores by split and by measures of difficulty, such as object size. It also
    shows the words and phrases that the model most often gets wrong, and a gallery of the worst
    errors. The scores use the default arguments of `GroundingMetric`. The page has no scripts and
    loads nothing from the network, but it contains thumbnails of your images.

    Args:
        predictions: The .json, .pkl or .yaml file from `vlc-mm test --out`.
        out: The .html file to write.
        worst: How many errors to show.
        image_root: The folder that the images have moved to since the test. An image that is still
            not found is named in a warning and on the page.
        parser: The name or folder of the spaCy model that finds nouns, or 'rules' for simple
            English rules. The default is en_core_web_sm if it is installed, and otherwise 'rules'.

    Raises:
        InputError: If an argument or a record is invalid, or `out` cannot be written.
    """
    root = None if image_root is None else Path(image_root)
    if Path(out).suffix.lower() not in ('.html', '.htm'):
        raise InputError(f'Cannot write {out}. End its name with .html.')
    if worst < 0:
        raise InputError(f'The number of worst errors is {worst}. Give 0 or more.')
    if root and not os.path.isdir(root):
        raise InputError(f'The image root {root} is not a folder. Give the one with the photos.')
    check_output(out, [predictions])
    run = read_saved_run(Path(predictions))
    verdicts = judge_predictions(run)
    cards = [Card(run, row, verdicts[row], root) for row in find_worst_errors(run, verdicts, worst)]
    page = render_page(Path(predictions).name, run, verdicts, load_parser(parser), cards)
    write_output(out, page)
    problems = dict.fromkeys(card.problem for card in cards if card.problem)
    for problem in problems:
        _LOG.warning('warning: %s', replace_unprintable(problem))
    if problems:
        _LOG.warning('note: if the photos have moved, give their folder with --image-root.')
