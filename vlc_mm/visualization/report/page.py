"""Render the report's HTML from the Jinja templates in `templates/`."""

import re
from collections.abc import Sequence

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from vlc_mm.evaluation.breakdown import compute_breakdowns, compute_scores, group_by_split
from vlc_mm.evaluation.failing_terms import find_failing_terms, list_trials
from vlc_mm.evaluation.saved_run import SavedRun
from vlc_mm.evaluation.verdicts import Verdict
from vlc_mm.text.nouns import Parser
from vlc_mm.visualization.report.gallery import Card

_MAX_SPLITS = 100
_UNPRINTABLE = re.compile('[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ud800-\udfff]')


def replace_unprintable(text: str) -> str:
    """Replace the control characters and lone surrogates that are invalid in HTML with U+FFFD."""
    return _UNPRINTABLE.sub('\ufffd', text)


def render_page(
    name: str, run: SavedRun, verdicts: Sequence[Verdict], parser: Parser, cards: Sequence[Card]
) -> str:
    """Compute a run's scores, and return the whole page as HTML.

    Args:
        name: The name of the predictions' file, for the page's title.
        run: The predictions.
        verdicts: One for each prediction.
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
        percent='{:.0%}'.format,
        thousands='{:,}'.format,
    )
    splits = list(group_by_split(run).items())
    thresholds = [text.min_score for text in run.instances if text is not None]
    trials = list(list_trials(run, verdicts))
    page = environment.get_template('page.html').render(
        name=name,
        parser=parser.name,
        count=len(run.texts),
        photos=len(set(run.image_paths)),
        is_single_box=run.is_single_box,
        min_score=next(iter(thresholds), None),
        num_targeted=int((run.num_boxes > 0).sum()),
        num_masks=int((~np.isnan(run.mask_union)).sum()),
        overall=compute_scores(run),
        num_splits=len(splits),
        splits=[(key, len(rows), compute_scores(run, rows)) for key, rows in splits[:_MAX_SPLITS]],
        errors=sum(verdict.error is not None for verdict in verdicts),
        breakdowns=compute_breakdowns(run, verdicts, parser),
        failing_words=find_failing_terms(trials),
        failing_phrases=find_failing_terms(trials, as_phrases=True),
        cards=cards,
    )
    return replace_unprintable(page)
