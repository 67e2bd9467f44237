"""How near the patches of photos lie to the nouns of their captions (section 6)."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlc_mm.analysis.affinity_maps import CheckpointPaths, Span, listed, load_text_reader, span_maps
from vlc_mm.datasets.formats import Record
from vlc_mm.datasets.manifests import read_captions_by_domain
from vlc_mm.errors import InputError
from vlc_mm.inference.batching import InferenceBatcher
from vlc_mm.inference.queries import Query
from vlc_mm.inference.truncation import truncate_texts
from vlc_mm.text.nouns import load_parser
from vlc_mm.visualization.similarities import EDGES, MEASURES, plot_similarities

_NOCAPS_ORDER = {'in-domain': 0, 'near-domain': 1, 'out-domain': 2}
_MOST_DOMAINS = 8


class _Tally:
    def __init__(self) -> None:
        self.counts = {measure: np.zeros(len(EDGES) - 1, np.int64) for measure in MEASURES}
        self.sums = dict.fromkeys(MEASURES, 0.0)

    def add(self, cosines: np.ndarray) -> None:
        """`cosines` are `(nouns, patches)`."""
        for measure, values in zip(MEASURES, (cosines, cosines.max(axis=1)), strict=True):
            self.counts[measure] += np.histogram(values.clip(-1, 1), EDGES)[0]
            self.sums[measure] += float(values.sum(dtype=np.float64))

    def summary(self) -> dict[str, float]:
        means = {name: total / int(self.counts[name].sum()) for name, total in self.sums.items()}
        return {'nouns': int(self.counts['nearest_patch'].sum()), **means}


def _sampled(rows: list[Record], limit: int | None) -> list[Record]:
    """At most `limit` captions a domain, evenly spaced, with nocaps' domains in their order."""
    if limit is not None and limit < 1:
        raise InputError(f'The limit is {limit}. Give 1 or more.')
    domains = defaultdict(list)
    for row in rows:
        domains[row.fields['domain']].append(row)
    if len(domains) > _MOST_DOMAINS:
        raise InputError(f'There are {len(domains)} domains. Keep at most {_MOST_DOMAINS}.')
    kept = []
    for name in sorted(domains, key=lambda name: _NOCAPS_ORDER.get(name, 3)):
        count = min(limit or len(rows), len(own := domains[name]))
        kept += [own[number * len(own) // count] for number in range(count)]
    return kept


def _tallies(
    batcher: InferenceBatcher, rows: Sequence[Record], nouns: Sequence[list[Span]]
) -> dict[str, _Tally]:
    queries, tallies = [*map(Query.of, rows)], defaultdict[str, _Tally](_Tally)
    truncate_texts(batcher.inference_model.model, queries)
    for batch in batcher.batches(queries, 'Nouns'):
        spans = [nouns[item.place] for item in batch]
        for item, maps in zip(batch, span_maps(batcher, batch, spans), strict=True):
            cosines = maps[1:].flatten(1)
            if len(cosines := cosines[cosines.isfinite().all(dim=1)]):
                tallies[rows[item.place].fields['domain']].add(cosines.numpy())
    return tallies


def draw_nouns(
    checkpoints: CheckpointPaths,
    captions: str | os.PathLike,
    *,
    image_root: str | os.PathLike | None = None,
    limit: int | None = None,
    parser: str | None = None,
    batch_size: int | None = None,
    progress: bool = True,
    **options: Any,
) -> tuple[Image.Image, dict[str, Any]]:
    """The distributions by domain, and their means by model, with the `parser` that was used.

    Args:
        captions: nocaps' file, or a manifest with a `domain` in each row.
        limit: The most captions to take from each domain.
        parser: A spaCy model, or 'rules'.
    """
    root = None if image_root is None else os.path.expanduser(image_root)
    rows = _sampled(read_captions_by_domain(Path(captions).expanduser(), root), limit)
    reader = load_parser(parser)
    nouns = [parse.nouns for parse in reader.parse([row.text or '' for row in rows])]
    rows, nouns = [row for row, own in zip(rows, nouns, strict=True) if own], [*filter(None, nouns)]
    # A mistake in the second name must not come to light after the first model's run.
    batchers = [
        InferenceBatcher(load_text_reader(c, **options), batch_size, progress)
        for c in listed(checkpoints)
    ]
    found = {batcher.inference_model.source: _tallies(batcher, rows, nouns) for batcher in batchers}
    if not all(found.values()):
        raise InputError(f'No caption of {captions} has a noun. Give captions in English.')
    counts = {m: {domain: t.counts for domain, t in own.items()} for m, own in found.items()}
    means = {m: {domain: t.summary() for domain, t in own.items()} for m, own in found.items()}
    return plot_similarities(counts), {'parser': reader.name, 'models': means}
