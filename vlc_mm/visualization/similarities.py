"""Plots how near patches lie to nouns, by domain (the paper's figure 7)."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from vlc_mm.visualization.sheets import rendered, wrapped

EDGES = np.linspace(-1, 1, 101)
MEASURES = {'every_patch': 'every patch', 'nearest_patch': 'nearest patch'}


def plot_similarities(counts: Mapping[str, Mapping[str, Mapping[str, np.ndarray]]]) -> Image.Image:
    """`counts[model][domain][measure]` is a histogram over `EDGES`."""
    domains = [*dict.fromkeys(domain for own in counts.values() for domain in own)]
    width = max(6.0, 4.0 * len(domains))
    figure = Figure(figsize=(width, 6), layout='constrained')
    grid = figure.subplots(len(MEASURES), len(domains), sharex=True, sharey='row', squeeze=False)
    used, handles = np.zeros(len(EDGES) - 1, bool), {}
    for cells, (measure, label) in zip(grid, MEASURES.items(), strict=True):
        cells[0].set_ylabel(f'{label}, density')
        for axes, domain in zip(cells, domains, strict=True):
            for number, (model, own) in enumerate(counts.items()):
                if domain in own:
                    bins = own[domain][measure]
                    density, used = bins / bins.sum() / np.diff(EDGES), used | (bins > 0)
                    handles[model] = axes.stairs(
                        density, EDGES, fill=True, alpha=0.55, color=f'C{number}'
                    )
    for top, bottom, domain in zip(grid[0], grid[-1], domains, strict=True):
        top.set_title(wrapped(domain, 3.5), parse_math=False)
        bottom.set_xlabel('cosine of a noun and a patch')
    grid[0, 0].set_xlim(EDGES[:-1][used].min() - 0.05, EDGES[1:][used].max() + 0.05)
    names = [wrapped(model, width - 1) for model in handles]
    legend = figure.legend([*handles.values()], names, loc='outside lower center', frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return rendered(figure)
