"""Recall of image-to-text and text-to-image retrieval."""

from collections.abc import Iterable
from statistics import fmean

from mmpretrain.registry import METRICS

from vlc_mm.errors import InputError
from vlc_mm.evaluation.base import GatheredMetric

# The values of K for which recall at K is reported.
RECALL_KS = (1, 5, 10)


def _find_hits(ranking: list[int], targets: Iterable[int]) -> dict[int, bool]:
    """Tell, for each K, whether any of `targets` is among the first K of `ranking`."""
    return {k: not set(targets).isdisjoint(ranking[:k]) for k in RECALL_KS}


@METRICS.register_module()
class RetrievalMetric(GatheredMetric):
    """Reports recall at 1, 5 and 10 from the rankings that `RetrievalLoop` computes.

    - `text_recall_K`: The fraction of images with a correct caption among their top K captions.
    - `image_recall_K`: The fraction of captions with the correct image among their top K images.
    - `mean_recall`: The mean of those six values.

    Candidates with equal scores are ranked in the order of the annotation file.
    """

    def process_sample(self, sample: dict) -> dict:
        """Find the hits of one image as a query, and of each of its captions as a query.

        Args:
            sample: An image with its index (`sample_idx`), its captions' indices
                (`text_indices`), its best-scoring captions in order (`pred_texts`), and the
                best-scoring images for each of its own captions (`pred_images`).
        """
        if 'pred_texts' not in sample:
            raise InputError(
                "RetrievalMetric needs rankings. Set type='RetrievalLoop' in val_cfg and test_cfg."
            )
        text_hits = [_find_hits(sample['pred_texts'], sample['text_indices'])]
        image_hits = [_find_hits(top, [sample['sample_idx']]) for top in sample['pred_images']]
        return {'text': text_hits, 'image': image_hits}

    def compute_metrics(self, results: list) -> dict[str, float]:
        """Average the hits over the queries of each direction."""
        metrics = {
            f'{kind}_recall_{k}': fmean(hits[k] for result in results for hits in result[kind])
            for kind in ('text', 'image')
            for k in RECALL_KS
        }
        return {**metrics, 'mean_recall': fmean(metrics.values())}
