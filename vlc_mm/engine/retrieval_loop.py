"""The validation and test loop of retrieval, which scores every image against every text.

Progress is saved in the work directory with `torch.save`, as a dict of the fields of `Rankings`.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.dist import all_gather_object, barrier, broadcast_object_list
from mmengine.runner import Runner, ValLoop, autocast
from mmpretrain.registry import LOOPS
from torch.utils.data import DataLoader

from vlc_mm.compat.checkpoint_loading import load_safely
from vlc_mm.datasets import RetrievalDataset
from vlc_mm.engine.digests import compute_digest, compute_images_digest
from vlc_mm.engine.evaluation_precision import choose_gpu_dtype
from vlc_mm.engine.pair_scoring import PairScorer, all_gather_rows
from vlc_mm.engine.preemption import PreemptionHook, make_signal_proof
from vlc_mm.engine.wrappers import unwrap_model
from vlc_mm.errors import InputError, require_at_least
from vlc_mm.evaluation.retrieval import RECALL_KS
from vlc_mm.files import atomic_write
from vlc_mm.heartbeat import keep_in_touch
from vlc_mm.models import VLCMatching
from vlc_mm.ops.ranking import Rankings

# It is part of a progress file's name, so a file of another version is never read.
_FORMAT_VERSION = 1
_HALF_DTYPES = (torch.bfloat16, torch.float16)


def _to_list(indices: torch.Tensor, scores: torch.Tensor) -> list[int]:
    """List a row of `Rankings` without its empty entries."""
    return indices[scores > -torch.inf].tolist()


@LOOPS.register_module()
class RetrievalLoop(ValLoop):
    """Evaluates retrieval by finding each image's top ten texts and each text's top ten images.

    Use it as `val_cfg` or as `test_cfg`. It works in rounds. In each round, every rank scores as
    many images as the data loader's `batch_size`. Progress is saved in the work directory, so if
    the job is interrupted, repeat the command to resume, with any number of ranks.

    Args:
        runner: The runner, whose model is a `VLCRetrieval` or a `VLCMatching`.
        dataloader: A data loader over a `RetrievalDataset`, or its config.
        evaluator: The evaluator, or its config.
        shortlist: Use the model's contrastive head to select this many candidates for each image
            and each text, and score only those pairs. None scores all pairs.
        pairs_at_once: The number of pairs in one forward pass. Lower it to save memory.
        save_interval: The number of seconds between saves. Each save also logs the remaining time.
        fp16: Score in half precision. If the config does not set this, a GPU uses the training
            precision.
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
        self.gallery = self.dataloader.dataset
        model = unwrap_model(runner.model)
        if not isinstance(self.gallery, RetrievalDataset) or not isinstance(model, VLCMatching):
            raise InputError('RetrievalLoop takes a RetrievalDataset and a VLCRetrieval. Set both.')
        if shortlist is not None and shortlist < max(RECALL_KS):
            raise InputError(f'shortlist is {shortlist}. Give {max(RECALL_KS)} or more, or None.')
        if shortlist and model.contrastive_head is None:
            raise InputError(
                'A shortlist needs a model trained with model.contrastive_head. To score all '
                'pairs, set shortlist=None in test_cfg and val_cfg.'
            )
        require_at_least('pairs_at_once', pairs_at_once, 1)
        self.shortlist = shortlist
        self.pairs_at_once = pairs_at_once
        self.save_interval = save_interval
        self._dtype: torch.dtype | None = None  # A GPU's.

    def run(self) -> dict:
        """Score the gallery and return the metrics, or save and exit if the job is preempted."""
        runner = self.runner
        stage = 'val' if runner._val_loop is self else 'test'
        runner.call_hook(f'before_{stage}')
        runner.call_hook(f'before_{stage}_epoch')
        runner.model.eval()
        texts = [self.gallery.get_texts(index) for index in range(len(self.gallery))]
        # During training, the training loop's hook is already handling signals.
        hooks = [hook for hook in runner.hooks if isinstance(hook, PreemptionHook)]
        in_training = stage == 'val' and bool(hooks)
        preemption = hooks[0] if in_training else PreemptionHook()
        remedy = None if in_training else 'Run the same command again.'
        with (
            torch.no_grad(),
            nullcontext() if in_training else preemption.catch_signals(),
            preemption.exit_on_preemption(runner, remedy),
        ):
            if get_device() == 'cuda':
                self._dtype = choose_gpu_dtype(runner, stage, self.fp16)
            scorer = PairScorer(unwrap_model(runner.model), list(chain(*texts)), self.pairs_at_once)
            with keep_in_touch():
                name = f'retrieval_{self._fingerprint(scorer, stage)}.progress'
            file = Path(runner.work_dir, name)
            rankings = self._score_all(scorer, file, preemption)
            if rankings.done < len(texts):
                preemption.log_and_exit(runner, remedy)
        for sample in self._make_samples(rankings, texts):
            self.evaluator.process(data_samples=[sample])
        metrics = self.evaluator.evaluate(len(texts))
        runner.call_hook(f'after_{stage}_epoch', metrics=metrics)
        runner.call_hook(f'after_{stage}')
        if runner.rank == 0:
            file.unlink(missing_ok=True)
        return metrics

    def _autocast(self) -> AbstractContextManager:
        if self._dtype in _HALF_DTYPES:
            return autocast(dtype=self._dtype)
        return autocast(enabled=self.fp16)

    def _score_all(self, scorer: PairScorer, file: Path, preemption: PreemptionHook) -> Rankings:
        """Score the images that `file` lacks, until all are done or any rank gets a signal."""
        num_images, num_texts = len(self.gallery), len(scorer.tokens.ids)
        rankings = self._load_progress(file, num_texts)
        if self.shortlist or scorer.model.add_similarity:
            with self._autocast():
                scorer.embed(self._load_images(0), self.shortlist)
        first, scored = rankings.done, 0
        batches = self._load_images(first)
        start_time, save_time = time.monotonic(), -torch.inf
        try:
            while rankings.done < num_images:
                rows = self._score_round(scorer, batches, rankings.done)
                rankings = rankings.add_images(rows)
                scored += int(rows.isfinite().sum())
                if (now := time.monotonic()) - save_time >= self.save_interval:
                    self._save_progress(rankings, file)
                    save_time = now
                    seconds_per_image = (now - start_time) / (rankings.done - first)
                    eta = timedelta(seconds=round(seconds_per_image * (num_images - rankings.done)))
                    self.runner.logger.info(f'Retrieval [{rankings.done}/{num_images}]  eta: {eta}')
                if any(all_gather_object(preemption.requested)):
                    break
        finally:
            self._save_progress(rankings, file)
        barrier()  # No rank may exit, and have the job killed, before the file is written.
        if total := (rankings.done - first) * num_texts:
            self.runner.logger.info(f'Scored {scored} of {total} pairs ({scored / total:.1%}).')
        return rankings

    def _score_round(self, scorer: PairScorer, batches: Iterator, first: int) -> torch.Tensor:
        """Score each rank's next images, and return all their rows, from image `first` on."""
        with keep_in_touch(), self._autocast():
            images = islice(batches, self.dataloader.batch_size)
            local_rows = {index: scorer.row(index, batch) for index, batch in images}
        rows = all_gather_rows(local_rows)
        for index, row in enumerate(rows, first):
            if row.isnan().any():
                raise InputError(
                    f'A score of {self.gallery.get_data_info(index)["img_path"]} is not finite. '
                    'Test with test_cfg.fp16=False and no --amp, or test an earlier checkpoint.'
                )
        return rows

    def _load_images(self, first: int) -> Iterator[tuple[int, dict]]:
        """Load this rank's images from index `first` on, each as its index and a batch of one."""
        indices = range(first + self.runner.rank, len(self.gallery), self.runner.world_size)
        loader = DataLoader(
            self.gallery,
            sampler=indices,
            num_workers=self.dataloader.num_workers,
            collate_fn=self.dataloader.collate_fn,
            worker_init_fn=make_signal_proof(self.dataloader.worker_init_fn),
        )
        return zip(indices, loader, strict=True)

    def _fingerprint(self, scorer: PairScorer, stage: str) -> str:
        """Hash everything that the scores depend on, to name the progress file."""
        if self.runner.rank != 0:
            return ''  # Only rank 0 touches the file.
        model, config = scorer.model, self.runner.cfg
        records = [self.gallery.get_data_info(index) for index in range(len(self.gallery))]
        data = compute_images_digest(records), scorer.tokens.ids.tolist()
        pipeline = config.get(f'{stage}_dataloader', {}).get('dataset', {}).get('pipeline')
        pixels = config.get('model', {}).get('data_preprocessor'), config.get('data_preprocessor')
        precision = self._dtype if self._dtype in _HALF_DTYPES else self.fp16
        scoring = type(model).__name__, model.add_similarity, self.shortlist, precision
        settings = [_FORMAT_VERSION, data, pipeline, pixels, scoring]
        # Only for late fusion, so that the files of fully fused models keep their released names.
        if model.backbone.has_deep_stems:
            settings.append(model.encoder_settings())
        return compute_digest(*settings, model=model)

    def _load_progress(self, file: Path, num_texts: int) -> Rankings:
        """Return, on every rank, the rankings in `file`, or empty ones if it cannot be read."""
        rankings = [Rankings.empty(len(self.gallery), num_texts, max(RECALL_KS))]
        if self.runner.rank == 0 and file.is_file():
            try:
                rankings = [Rankings(**load_safely(file, 'cpu'))]
                self.runner.logger.info(f'Resuming {file}: {rankings[0].done} images are done.')
            except (InputError, TypeError):
                self.runner.logger.warning(f'{file} is damaged, so scoring starts over.')
        broadcast_object_list(rankings)
        return rankings[0]

    def _save_progress(self, rankings: Rankings, file: Path) -> None:
        if self.runner.rank == 0 and rankings.done:
            with atomic_write(file) as stream:
                torch.save(vars(rankings), stream)

    def _make_samples(self, rankings: Rankings, texts: list[list[str]]) -> Iterator[dict]:
        """Yield the evaluator's sample for each of this rank's images."""
        starts = [0, *accumulate(map(len, texts))]
        for index in range(self.runner.rank, len(texts), self.runner.world_size):
            rows = list(range(starts[index], starts[index + 1]))
            best_texts = _to_list(rankings.texts[index], rankings.text_scores[index])
            yield dict(
                sample_idx=index,
                img_path=self.gallery.get_data_info(index)['img_path'],
                texts=texts[index],
                text_indices=rows,
                pred_texts=best_texts,
                pred_text_scores=rankings.text_scores[index, : len(best_texts)].tolist(),
                pred_images=[_to_list(rankings.images[t], rankings.image_scores[t]) for t in rows],
            )
