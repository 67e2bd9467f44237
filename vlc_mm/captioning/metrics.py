"""Metrics for how accurate, how varied and how discriminative generated captions are."""

import json
import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from mmengine.logging import print_log
from mmpretrain.registry import METRICS

from vlc_mm.captioning.scores.coco import compute_caption_scores
from vlc_mm.captioning.scores.java import JAVA_SCORES, compute_java_score
from vlc_mm.captioning.vocabulary import ends_badly, split_caption
from vlc_mm.datasets.identity import digest
from vlc_mm.errors import InputError
from vlc_mm.evaluation.base import GatheredMetric
from vlc_mm.evaluation.retrieval import RECALL_KS
from vlc_mm.evaluation.submissions import SubmissionMetric

_CAPTIONS_PER_CHUNK = 1024


@METRICS.register_module()
class CaptionMetric(SubmissionMetric):
    """Scores generated captions against their references, and can save them in COCO's format.

    `CIDEr`, `Bleu_1` to `Bleu_4` and `ROUGE_L` have the same values as in pycocoevalcap, and need
    no Java. The tokenizer follows rules for English. Three more metrics are reported:

    - `uniqueness`: The number of distinct captions, divided by the number of images.
    - `novelty`: The fraction of captions that are not in the dataset's `train_file`, if it has one.
    - `bad_ending_rate`: The fraction of captions that stop in mid-phrase, such as "a man with a".

    In the submission file, `image_id` is the image's COCO id if it has one, and otherwise its file
    name. `vlc-mm score-captions` accepts both.

    Args:
        java_scores: Any of 'METEOR' and 'SPICE'. They need pycocoevalcap and Java, and are skipped
            with a warning if they cannot run. SPICE is slow and leaves the test's GPUs idle, so
            prefer `vlc-mm score-captions --spice`. SPICE downloads CoreNLP, and has been tested
            only against a mock.
        **kwargs: The arguments of `SubmissionMetric`.
    """

    prediction_key = 'pred_caption'
    label_keys = ('gt_caption', 'text')

    def __init__(self, java_scores: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.java_scores = [java_scores] if isinstance(java_scores, str) else java_scores
        if not set(self.java_scores) <= set(JAVA_SCORES):
            raise InputError(f'java_scores is {java_scores!r}. Choose among {list(JAVA_SCORES)}.')

    def keep(self, sample: dict) -> dict:
        """Return the fields of a predicted sample that `score` and `submit` need."""
        return {key: sample.get(key) for key in ('image_id', 'pred_caption', 'gt_caption')}

    def score(self, results: list[dict]) -> dict[str, float]:
        """Compute all the scores over the labeled results."""
        captions = [split_caption(result['pred_caption']) for result in results]
        references = [[split_caption(text) for text in result['gt_caption']] for result in results]
        scores = compute_caption_scores(captions, references)
        for name in self.java_scores:
            try:
                scores[name] = compute_java_score(name, captions, references)
            except InputError as error:
                print_log(f'Skipping a score. {error}', logger='current', level=logging.WARNING)
        scores['uniqueness'] = len(set(captions)) / len(captions)
        if (training := (self.dataset_meta or {}).get('training_captions')) is not None:
            digests = np.array([digest(' '.join(words)) for words in captions], dtype=np.uint64)
            scores['novelty'] = float(1 - np.isin(digests, training).mean())
        return {**scores, 'bad_ending_rate': fmean(map(ends_badly, captions))}

    def submit(self, results: list[dict]) -> str:
        """Return the captions as JSON in COCO's result format."""
        entries = [dict(image_id=r['image_id'], caption=r['pred_caption']) for r in results]
        return json.dumps(entries)


@METRICS.register_module()
class SelfRetrievalMetric(GatheredMetric):
    """Measures how often the captioner's retriever finds a caption's image in the whole set.

    `recall_K` is the fraction of captions whose image ranks in the top K. Ties go to the image
    that comes first in the dataset.
    """

    def process_sample(self, sample: dict) -> list[np.ndarray]:
        """Return the sample's image embedding `(D,)` and caption embeddings `(N, D)`."""
        return [sample[key].cpu().numpy() for key in ('image_embedding', 'caption_embedding')]

    def compute_metrics(self, results: list) -> dict[str, float]:
        """Rank all images for every caption, and return the recalls."""
        images = torch.from_numpy(np.stack([image for image, _ in results]))
        captions = torch.from_numpy(np.concatenate([texts for _, texts in results]))
        if not (images.isfinite().all() and captions.isfinite().all()):
            raise InputError(
                'An embedding is not finite. Test with test_cfg.fp16=False and no --amp, or test '
                'an earlier checkpoint.'
            )
        positives = torch.repeat_interleave(torch.tensor([len(texts) for _, texts in results]))
        ranks = torch.empty_like(positives)
        for rows in torch.arange(len(captions)).split(_CAPTIONS_PER_CHUNK):
            scores = captions[rows] @ images.T
            target = scores.gather(1, positives[rows, None])
            is_earlier = torch.arange(len(images)) < positives[rows, None]
            ranks[rows] = ((scores > target) | ((scores == target) & is_earlier)).sum(dim=1)
        return {f'recall_{k}': float((ranks < k).double().mean()) for k in RECALL_KS}
