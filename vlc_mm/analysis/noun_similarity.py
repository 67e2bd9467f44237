"""Measure how similar image patches are to the nouns of their captions (the paper's section 6)."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlc_mm.analysis.affinity_maps import Checkpoints, Span, compute_span_maps, load_models
from vlc_mm.datasets.formats import Record
from vlc_mm.datasets.manifests import read_captions_by_domain
from vlc_mm.errors import InputError
from vlc_mm.inference.batching import InferenceBatcher
from vlc_mm.inference.queries import Query
from vlc_mm.inference.truncation import truncate_texts
from vlc_mm.text.nouns import load_parser
from vlc_mm.visualization.similarities import BIN_EDGES, MEASURES, plot_similarities

_NOCAPS_ORDER = {'in-domain': 0, 'near-domain': 1, 'out-domain': 2}
_MAX_DOMAINS = 8


def _sample_by_domain(records: list[Record], limit: int | None) -> list[Record]:
    """Take up to `limit` evenly spaced captions from each domain. nocaps' domains come first."""
    if limit is not None and limit < 1:
        raise InputError(f'The limit is {limit}. Give 1 or more.')
    by_domain = defaultdict(list)
    for record in sorted(records, key=lambda r: _NOCAPS_ORDER.get(r.fields['domain'], 3)):
        by_domain[record.fields['domain']].append(record)
    if len(by_domain) > _MAX_DOMAINS:
        raise InputError(f'There are {len(by_domain)} domains. Keep at most {_MAX_DOMAINS}.')
    sample = []
    for group in by_domain.values():
        count = min(limit or len(group), len(group))
        sample += [group[index * len(group) // count] for index in range(count)]
    return sample


def _measure_similarities(
    batcher: InferenceBatcher, records: list[Record], nouns: dict[Any, list[Span]]
) -> tuple[dict, dict]:
    """Run one model on the records, whose nouns' spans are `nouns[record.text]`.

    Returns:
        The histograms of the cosines, and their means. Both are by domain and then by the name in
        `MEASURES`. Beside each domain's means is its number of 'nouns'.
    """
    queries = [Query.from_record(record) for record in records]
    truncate_texts(batcher.inference_model.model, queries)
    counts: dict = defaultdict(lambda: dict.fromkeys(MEASURES, 0))
    sums: dict = defaultdict(float)
    for batch in batcher.batches(queries, 'Nouns'):
        spans = [nouns[item.query.text] for item in batch]
        batch_maps = compute_span_maps(batcher.inference_model, batch, spans)
        for item, maps in zip(batch, batch_maps, strict=True):
            domain = records[item.index].fields['domain']
            for cosines in maps[1:].numpy():
                if np.isfinite(cosines).all():  # A noun that was cut off has a map of NaN.
                    for measure, values in zip(MEASURES, (cosines, cosines.max()), strict=True):
                        counts[domain][measure] += np.histogram(values.clip(-1, 1), BIN_EDGES)[0]
                        sums[domain, measure] += float(values.sum(dtype=np.float64))
    means = {}
    for domain, histograms in counts.items():
        averages = {name: sums[domain, name] / int(histograms[name].sum()) for name in MEASURES}
        means[domain] = {'nouns': int(histograms['nearest_patch'].sum()), **averages}
    return counts, means


def draw_nouns(
    checkpoints: Checkpoints,
    captions: str | os.PathLike,
    *,
    image_root: str | os.PathLike | None = None,
    limit: int | None = None,
    parser: str | None = None,
    batch_size: int | None = None,
    progress: bool = True,
    **options: Any,
) -> tuple[Image.Image, dict[str, Any]]:
    """Plot the cosine similarities between the nouns of each caption and its image's patches.

    The similarities are grouped by domain. A domain is a subset of the captions, such as the
    in-domain, near-domain and out-domain subsets of the nocaps dataset.

    Args:
        checkpoints: One checkpoint, or several to compare.
        captions: The nocaps annotation file, or a manifest with a `domain` in each row.
        image_root: The image folder. The default is the folder that contains `captions`.
        limit: The maximum number of captions to take from each domain.
        parser: The spaCy model that finds the nouns, or 'rules' for simple English rules.
        batch_size: Default: 8 on a CPU and 32 on a GPU.
        progress: Show a progress bar during a long job.
        **options: `device`, `image_size`, and arguments of the model as for `load_model`.

    Returns:
        The figure and a summary dict. `summary['parser']` is the parser's name.
            `summary['models'][checkpoint][domain]` is a dict with three keys. 'nouns' is the number
            of nouns. 'every_patch' is the mean similarity between a noun and all patches.
            'nearest_patch' is the mean similarity between a noun and its most similar patch.
    """
    root = None if image_root is None else os.path.expanduser(image_root)
    records = _sample_by_domain(read_captions_by_domain(Path(captions).expanduser(), root), limit)
    noun_parser = load_parser(parser)
    parses = noun_parser.parse([record.text or '' for record in records])
    nouns = {record.text: parse.nouns for record, parse in zip(records, parses, strict=True)}
    records = [record for record in records if nouns[record.text]]
    counts, means = {}, {}
    # Load all models first, so that a mistyped second name does not waste the first model's run.
    for _, loaded in list(load_models(checkpoints, needs_text=True, **options)):
        name, batcher = loaded.source, InferenceBatcher(loaded, batch_size, progress)
        counts[name], means[name] = _measure_similarities(batcher, records, nouns)
        if not counts[name]:
            raise InputError(f'No caption of {captions} has a noun. Give captions in English.')
    return plot_similarities(counts), {'parser': noun_parser.name, 'models': means}
