"""How good, how varied and how discriminative captions are."""

import json
import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from mmengine.logging import print_log
from mmpretrain.registry import METRICS

from vlc_mm.captioning.scores.coco import caption_scores
from vlc_mm.captioning.scores.java import JAVA_SCORES, java_score
from vlc_mm.captioning.vocabulary import caption_words, ends_badly
from vlc_mm.datasets.identity import digest
from vlc_mm.errors import InputError
from vlc_mm.evaluation.base import GatheredMetric
from vlc_mm.evaluation.retrieval import DEPTHS
from vlc_mm.evaluation.submissions import SubmissionMetric

_CAPTIONS_AT_ONCE = 1024


@METRICS.register_module()
class CaptionMetric(SubmissionMetric):
    """`CIDEr`, `Bleu_1` to `Bleu_4` and `ROUGE_L`, and these shares of the captions:

    `uniqueness`, the distinct ones; `novelty`, those not in the data set's `train_file`; and
    `bad_ending_rate`. The submission is in COCO's layout for results.

    Args:
        java_scores: Any of 'METEOR' and 'SPICE'. One that cannot run is skipped with a warning.
    """

    prediction_key = 'pred_caption'
    label_keys = ('gt_caption', 'text')

    def __init__(self, java_scores: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.java_scores = [java_scores] if isinstance(java_scores, str) else java_scores
        if not set(self.java_scores) <= set(JAVA_SCORES):
            raise InputError(f'java_scores is {java_scores!r}. Choose among {[*JAVA_SCORES]}.')

    def keep(self, sample: dict) -> dict:
        return {key: sample.get(key) for key in ('image_id', 'pred_caption', 'gt_caption')}

    def score(self, results: list[dict]) -> dict[str, float]:
        captions = [caption_words(result['pred_caption']) for result in results]
        references = [[*map(caption_words, result['gt_caption'])] for result in results]
        scores = caption_scores(captions, references)
        for name in self.java_scores:
            try:
                scores[name] = java_score(name, captions, references)
            except InputError as error:
                print_log(f'Skipping a score. {error}', logger='current', level=logging.WARNING)
        scores['uniqueness'] = len(set(captions)) / len(captions)
        if (known := (self.dataset_meta or {}).get('training_captions')) is not None:
            keys = np.array([digest(' '.join(words)) for words in captions], dtype=np.uint64)
            scores['novelty'] = float(1 - np.isin(keys, known).mean())
        return {**scores, 'bad_ending_rate': fmean(map(ends_badly, captions))}

    def submit(self, results: list[dict]) -> str:
        return json.dumps(
            [dict(image_id=r['image_id'], caption=r['pred_caption']) for r in results]
        )


@METRICS.register_module()
class SelfRetrievalMetric(GatheredMetric):
    """`recall_K`: the share of captions with their image among their first K of the whole set.

    Equal scores rank in the file's order.
    """

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        keys = 'image_embedding', 'caption_embedding'
        self.results.extend([sample[key].cpu().numpy() for key in keys] for sample in data_samples)

    def compute_metrics(self, results: list) -> dict[str, float]:
        images = torch.from_numpy(np.stack([image for image, _ in results]))
        captions = torch.from_numpy(np.concatenate([own for _, own in results]))
        if not (images.isfinite().all() and captions.isfinite().all()):
            raise InputError('An embedding is not finite. Test without --amp, or earlier weights.')
        owners, places = torch.repeat_interleave(torch.tensor([len(c) for _, c in results])), []
        for rows in torch.arange(len(captions)).split(_CAPTIONS_AT_ONCE):
            scores, own = captions[rows] @ images.T, owners[rows, None]
            target, earlier = scores.gather(1, own), torch.arange(len(images)) < own
            places.append(((scores > target) | (scores == target) & earlier).sum(dim=1))
        return {f'recall_{k}': float((torch.cat(places) < k).double().mean()) for k in DEPTHS}
