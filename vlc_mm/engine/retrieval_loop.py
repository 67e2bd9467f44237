"""Validation and testing of retrieval: every image against every text."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from datetime import timedelta
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object, barrier, broadcast_object_list
from mmengine.runner import Runner, ValLoop, autocast
from mmpretrain.registry import LOOPS
from torch.utils.data import DataLoader

from vlc_mm.compat.checkpoint_loading import load_safely
from vlc_mm.datasets import RetrievalDataset
from vlc_mm.engine.digests import digest_of, digest_of_images
from vlc_mm.engine.pair_scoring import PairScorer
from vlc_mm.engine.preemption import PreemptionHook, surviving_signals
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError
from vlc_mm.evaluation.retrieval import DEPTHS
from vlc_mm.files import atomic_write
from vlc_mm.models import VLCMatching
from vlc_mm.ops.ranking import Rankings

# It is part of a progress file's name, so a file of another version is never read.
_FORMAT_VERSION = 1


def _filled(indices: torch.Tensor, scores: torch.Tensor) -> list[int]:
    return indices[scores > -torch.inf].tolist()


@LOOPS.register_module()
class RetrievalLoop(ValLoop):
    """Serves as `val_cfg` and as `test_cfg`. It keeps the ten best of each image and each text.

    In a round, each rank scores the loader's `batch_size` images. Progress is saved between rounds,
    and the same command goes on from there, on any number of ranks.

    Args:
        shortlist: Score only each image's and each text's this many nearest, by the model's
            contrastive head. None scores all pairs.
        pairs_at_once: The pairs in one forward pass.
        save_interval: Seconds between two saves, each with a log of the time left.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        evaluator: Any,
        shortlist: int | None = None,
        pairs_at_once: int = 128,
        save_interval: float = 60,
        fp16: bool = False,
    ) -> None:
        super().__init__(runner, dataloader, evaluator, fp16)
        self.gallery, model = self.dataloader.dataset, unwrap_model(runner.model)
        if not isinstance(self.gallery, RetrievalDataset) or not isinstance(model, VLCMatching):
            raise InputError('RetrievalLoop takes a RetrievalDataset and a VLCRetrieval. Set both.')
        if shortlist is not None and shortlist < max(DEPTHS):
            raise InputError(f'shortlist is {shortlist}. Give {max(DEPTHS)} or more, or None.')
        if shortlist and model.contrastive_head is None:
            raise InputError(
                'A shortlist needs a model trained with model.contrastive_head. To score all '
                'pairs, set shortlist=None in test_cfg and val_cfg.'
            )
        if pairs_at_once < 1:
            raise InputError(f'pairs_at_once is {pairs_at_once}. Give 1 or more.')
        self.shortlist, self.pairs_at_once = shortlist, pairs_at_once
        self.save_interval = save_interval

    def run(self) -> dict:
        runner = self.runner
        stage = 'val' if runner._val_loop is self else 'test'
        runner.call_hook(f'before_{stage}')
        runner.call_hook(f'before_{stage}_epoch')
        runner.model.eval()
        texts = [self.gallery.texts_of(index) for index in range(len(self.gallery))]
        # In validation, the training loop is listening already.
        listeners = [hook for hook in runner.hooks if isinstance(hook, PreemptionHook)]
        in_training = stage == 'val' and bool(listeners)
        preemption = listeners[0] if in_training else PreemptionHook()
        with torch.no_grad(), nullcontext() if in_training else preemption.listening():
            flat = [text for own in texts for text in own]
            scorer = PairScorer(unwrap_model(runner.model), flat, self.pairs_at_once)
            file = Path(runner.work_dir, f'retrieval_{self._fingerprint(scorer, stage)}.progress')
            rankings = self._rank(scorer, file, preemption)
            if rankings.done < len(texts):
                preemption.leave(runner, None if in_training else 'Run the same command again.')
        for sample in self._samples(rankings, texts):
            self.evaluator.process(data_samples=[sample])
        metrics = self.evaluator.evaluate(len(texts))
        runner.call_hook(f'after_{stage}_epoch', metrics=metrics)
        runner.call_hook(f'after_{stage}')
        if runner.rank == 0:
            file.unlink(missing_ok=True)
        return metrics

    def _fingerprint(self, scorer: PairScorer, stage: str) -> str:
        if self.runner.rank:
            return ''  # Only rank 0 touches the file.
        records = [*map(self.gallery.get_data_info, range(len(self.gallery)))]
        data = digest_of_images(records), scorer.tokens.ids.tolist()
        config = self.runner.cfg
        pipeline = config.get(f'{stage}_dataloader', {}).get('dataset', {}).get('pipeline')
        pixels = config.get('model', {}).get('data_preprocessor'), config.get('data_preprocessor')
        scoring = (
            type(scorer.model).__name__,
            scorer.model.add_similarity,
            self.shortlist,
            self.fp16,
        )
        settings = [_FORMAT_VERSION, data, pipeline, pixels, scoring]
        # Only for late fusion, so that the files of fully fused models keep their released names.
        if scorer.model.backbone.has_deep_stems:
            settings.append(scorer.model.encoder_settings())
        return digest_of(*settings, model=scorer.model)

    def _images(self, indices: Sequence[int]) -> Iterator[dict]:
        loader = self.dataloader
        options = dict(num_workers=loader.num_workers, collate_fn=loader.collate_fn)
        start = surviving_signals(loader.worker_init_fn)
        return iter(DataLoader(self.gallery, sampler=indices, worker_init_fn=start, **options))

    def _restore(self, file: Path, texts: int) -> Rankings:
        rankings = [Rankings.empty(len(self.gallery), texts, max(DEPTHS))]
        if self.runner.rank == 0 and file.is_file():
            try:
                rankings = [Rankings(**load_safely(file, 'cpu'))]
                self.runner.logger.info(
                    f'Going on from {file}: {rankings[0].done} images are done.'
                )
            except (InputError, TypeError):
                self.runner.logger.warning(f'{file} is damaged, so scoring starts afresh.')
        broadcast_object_list(rankings)
        return rankings[0]

    def _save(self, rankings: Rankings, file: Path) -> None:
        if self.runner.rank == 0 and rankings.done:
            with atomic_write(file) as stream:
                torch.save(vars(rankings), stream)

    def _rank(self, scorer: PairScorer, file: Path, preemption: PreemptionHook) -> Rankings:
        """Every image, or those done when a signal came."""
        rank, ranks, total = self.runner.rank, self.runner.world_size, len(self.gallery)
        rankings = self._restore(file, len(scorer.by_length))
        if self.shortlist or scorer.model.add_similarity:
            with autocast(enabled=self.fp16):
                scorer.embed(self._images(range(rank, total, ranks)), self.shortlist)
        first, pairs, signalled = rankings.done, 0, False
        own = range(first + rank, total, ranks)
        batches = zip(own, self._images(own), strict=True)
        start, saved = time.monotonic(), -np.inf
        try:
            while rankings.done < total and not signalled:
                with autocast(enabled=self.fp16):
                    taken = islice(batches, self.dataloader.batch_size)
                    rows = {index: scorer.row(index, batch).numpy() for index, batch in taken}
                parts = all_gather_object((rows, preemption.requested))
                signalled = any(requested for _, requested in parts)
                block = self._joined([rows for rows, _ in parts])
                rankings, pairs = rankings.with_rows(block), pairs + int(block.isfinite().sum())
                if (now := time.monotonic()) - saved >= self.save_interval:
                    self._save(rankings, file)
                    left = (now - start) / (rankings.done - first) * (total - rankings.done)
                    saved, eta = now, timedelta(seconds=round(left))
                    self.runner.logger.info(f'Retrieval [{rankings.done}/{total}]  eta: {eta}')
        finally:
            self._save(rankings, file)
        barrier()  # No rank may exit, and have the job killed, before the file is written.
        if possible := (rankings.done - first) * len(scorer.by_length):
            self.runner.logger.info(f'Scored {pairs} of {possible} pairs ({pairs / possible:.1%}).')
        return rankings

    def _joined(self, parts: list[dict[int, np.ndarray]]) -> torch.Tensor:
        rows = dict(sorted(item for part in parts for item in part.items()))
        for index, row in rows.items():
            if np.isnan(row).any():
                raise InputError(
                    f'A score of {self.gallery.get_data_info(index)["img_path"]} is not finite. '
                    'Test without --amp, or test an earlier checkpoint.'
                )
        return torch.from_numpy(np.stack([*rows.values()]))

    def _samples(self, rankings: Rankings, texts: list[list[str]]) -> Iterator[dict]:
        """This rank's share of the images, padded as MMEngine expects of a sampler."""
        firsts, ranks = [0, *accumulate(map(len, texts))], self.runner.world_size
        for place in range(self.runner.rank, -(-len(texts) // ranks) * ranks, ranks):
            index = place % len(texts)
            own = range(firsts[index], firsts[index + 1])
            ranked = _filled(rankings.texts[index], rankings.text_scores[index])
            yield dict(
                sample_idx=index,
                img_path=self.gallery.get_data_info(index)['img_path'],
                texts=texts[index],
                text_indices=[*own],
                pred_texts=ranked,
                pred_text_scores=rankings.text_scores[index, : len(ranked)].tolist(),
                pred_images=[_filled(rankings.images[t], rankings.image_scores[t]) for t in own],
            )
