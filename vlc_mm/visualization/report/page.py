"""Render the report's HTML from the Jinja templates in `templates/`."""

import re
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from vlc_mm.evaluation.breakdown import compute_breakdowns, compute_scores, compute_split_scores
from vlc_mm.evaluation.saved_run import SavedRun
from vlc_mm.text.nouns import Parser
from vlc_mm.visualization.report.gallery import Card

_UNPRINTABLE = re.compile('[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ud800-\udfff]')


def replace_unprintable(text: str) -> str:
    """Replace the control characters and lone surrogates that HTML cannot hold with U+FFFD."""
    return _UNPRINTABLE.sub('\ufffd', text)


def render_page(name: str, run: SavedRun, parser: Parser, cards: Sequence[Card]) -> str:
    """Compute a run's scores, and return the whole page as HTML.

    Args:
        name: The name of the predictions' file, for the page's title.
        run: The predictions.
        parser: Finds the nouns for the charts of difficulty.
        cards: The errors to show in the gallery.
    """
    environment = Environment(
        loader=PackageLoader(__package__, 'templates'),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        score=lambda value, digits=4: '\u2013' if value is None else f'{value:.{digits}f}',
        thousands='{:,}'.format,
    )
    page = environment.get_template('page.html').render(
        name=name,
        parser=parser.name,
        overall=compute_scores(run),
        splits=list(compute_split_scores(run).items()),
        photos=len(set(run.image_paths)),
        errors=int((~run.hits).sum()),
        breakdowns=compute_breakdowns(run, parser),
        cards=cards,
    )
    return replace_unprintable(page)
