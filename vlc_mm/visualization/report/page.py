"""Fills the page's template."""

import re
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from vlc_mm.evaluation.breakdown import breakdowns, scores, split_scores
from vlc_mm.evaluation.saved_run import SavedRun
from vlc_mm.text.nouns import Parser
from vlc_mm.visualization.report.gallery import Card

# HTML has no way to hold lone surrogates or these controls.
_UNWRITABLE = re.compile('[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ud800-\udfff]')


def writable(text: str) -> str:
    return _UNWRITABLE.sub('\ufffd', text)


def render_page(name: str, run: SavedRun, parser: Parser, cards: Sequence[Card]) -> str:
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
        overall=scores(run),
        splits=list(split_scores(run).items()),
        photos=len(set(run.photos)),
        errors=int((~run.hits).sum()),
        breakdowns=breakdowns(run, parser),
        cards=cards,
    )
    return writable(page)
