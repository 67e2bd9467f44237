"""Plot the cosine similarity of nouns and image patches by domain (the paper's figure 7).

`vlc_mm.analysis.noun_similarity` computes the histograms.
"""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from vlc_mm.visualization.sheets import render_figure, wrap_text

BIN_EDGES = np.linspace(-1, 1, 101)
# A noun is compared with every patch of its image, and with the most similar patch alone.
MEASURES = {'every_patch': 'every patch', 'nearest_patch': 'nearest patch'}


def plot_similarities(counts: Mapping[str, Mapping[str, Mapping[str, np.ndarray]]]) -> Image.Image:
    """Plot histograms in a grid, with a row for each measure and a column for each domain.

    Args:
        counts: `counts[model][domain][measure]` is a histogram over 100 equal bins from -1 to 1.
            Each model gets one colour, and need not have every domain.
    """
    domains = list(dict.fromkeys(domain for by_domain in counts.values() for domain in by_domain))
    width = max(6.0, 4.0 * len(domains))
    figure = Figure(figsize=(width, 6), layout='constrained')
    grid = figure.subplots(len(MEASURES), len(domains), sharex=True, sharey='row', squeeze=False)
    nonempty, handles = np.zeros(len(BIN_EDGES) - 1, bool), {}
    for index, (model, by_domain) in enumerate(counts.items()):
        for domain, histograms in by_domain.items():
            for axes, measure in zip(grid[:, domains.index(domain)], MEASURES, strict=True):
                nonempty |= histograms[measure] > 0
                density = histograms[measure] / histograms[measure].sum() / np.diff(BIN_EDGES)
                style = dict(fill=True, alpha=0.55, color=f'C{index}')
                handles[model] = axes.stairs(density, BIN_EDGES, **style)
    for axes, label in zip(grid[:, 0], MEASURES.values(), strict=True):
        axes.set_ylabel(f'{label}, density')
    for top, bottom, domain in zip(grid[0], grid[-1], domains, strict=True):
        top.set_title(wrap_text(domain, 3.5), parse_math=False)
        bottom.set_xlabel('cosine of a noun and a patch')
    grid[0, 0].set_xlim(BIN_EDGES[:-1][nonempty].min() - 0.05, BIN_EDGES[1:][nonempty].max() + 0.05)
    names = [wrap_text(model, width - 1) for model in handles]
    legend = figure.legend([*handles.values()], names, loc='outside lower center', frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return render_figure(figure)
