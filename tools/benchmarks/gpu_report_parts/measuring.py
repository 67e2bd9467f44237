"""Measures one row of the report, with the candidates of speed.py."""

import gc
import platform
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import SkipTest

import cv2
import torch
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope
from speed_cases import loading, predicting, pretraining
from speed_cases.inputs import Setup
from speed_cases.measuring import (
    Candidate,
    compute_quartiles,
    count_flops,
    measure_peak_bytes,
    measure_peak_flops,
    time_interleaved,
)

from gpu_report_parts.plan import Row
from vlc_mm.engine.gpu_checks import require_allotted_gpus, require_working_gpu
from vlc_mm.engine.mixed_precision import choose_dtype
from vlc_mm.engine.throughput import look_up_peak_tflops

# Each job's warm-up runs and timed runs on a GPU. The warm-up meets every shape of the inputs.
_RUNS = dict(pretrain=(8, 8), ground=(16, 32), retrieval=(1, 5), loader=(1, 5))
_REHEARSAL_RUNS = (1, 2)
_BATCHES_OF_CAPTIONS = 8


def _make_query(setup: Setup, variant: str) -> Candidate:
    if variant == 'ours':
        return predicting.make_our_query(setup)
    if find_spec('transformers') is None:
        raise SkipTest('transformers is not installed')
    if variant == 'vilt':
        return predicting.make_vilt_query(setup)
    import transformers

    if not hasattr(transformers, 'MMGroundingDinoConfig'):
        raise SkipTest(f'transformers {transformers.__version__} has no MM-Grounding-DINO')
    if setup.device.type == 'cpu':
        raise SkipTest('it has no tiny version')
    return predicting.make_dino_query(setup)


def _make_candidate(setup: Setup, row: Row) -> tuple[Candidate, int]:
    """Return a row's candidate, and the number of pairs in one run of it."""
    is_ours = row.variant != 'baseline'
    if row.job == 'ground':
        return _make_query(setup, row.variant), 1
    if row.job == 'retrieval':
        captions = _BATCHES_OF_CAPTIONS * row.batch
        return predicting.make_gallery_candidates(setup, captions)[is_ours], captions
    if row.job == 'loader':
        cv2.setNumThreads(0)
        return loading.make_candidates(setup)[is_ours], loading.PAIRS
    if is_ours:
        return pretraining.make_ours(setup, shared=row.variant == 'shared'), row.batch
    return pretraining.make_baseline(setup), row.batch


def _choose_compiler(setup: Setup) -> AbstractContextManager:
    """In a rehearsal, trace the blocks but generate no code, which takes minutes on a CPU."""
    if not setup.compiled or setup.device.type == 'cuda':
        return nullcontext()
    if not hasattr(torch.compiler, 'set_stance'):
        raise SkipTest('rehearsing it needs torch 2.6')
    return torch.compiler.set_stance(force_backend='eager')


class Measurer:
    """Call it with a row. It uses VLC-Base on a GPU, and a tiny model on the CPU.

    Args:
        folder: A temporary folder for generated files.
    """

    def __init__(self, folder: Path) -> None:
        init_default_scope('mmpretrain')
        MMLogger.get_current_instance().setLevel('ERROR')
        require_allotted_gpus(strict=True)
        self._on_gpu = torch.cuda.is_available()
        self._threads = torch.get_num_threads()
        if self._on_gpu:
            require_working_gpu()
            self._setup = Setup(torch.device('cuda'), choose_dtype('auto', 'cuda'), folder, 1)
            name = torch.cuda.get_device_name()
        else:
            self._setup = Setup(torch.device('cpu'), torch.float32, folder, 1)
            self._setup = replace(self._setup, arch='tiny', image_size=64)
            name = f'{platform.machine()} CPU'
        measured_tflops = measure_peak_flops(self._setup.device, self._setup.dtype) / 1e12
        self._peak_tflops = look_up_peak_tflops(name) or measured_tflops
        self._machine = dict(
            device=name,
            dtype=str(self._setup.dtype),
            python=platform.python_version(),
            torch=str(torch.__version__),
            peak_tflops=round(self._peak_tflops, 2),
            measured_matmul_tflops=round(measured_tflops, 2),
        )

    def __call__(self, row: Row) -> dict[str, Any]:
        """Return the row's figures, and facts about the machine under `machine`."""
        # The last row's model and batches, which may have ended in an exception.
        pretraining.make_batch.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()
        torch.set_num_threads(self._threads if self._on_gpu and row.job != 'loader' else 1)

        setup = replace(self._setup, batch=row.batch, compiled=row.variant == 'compiled')
        warm_ups, rounds = _RUNS[row.job] if self._on_gpu else _REHEARSAL_RUNS
        with _choose_compiler(setup):
            candidate, pairs = _make_candidate(setup, row)
            time_interleaved([candidate], rounds, setup.device, warm_ups)
            peak_bytes = measure_peak_bytes(candidate, setup.device)
        low, seconds, high = compute_quartiles(candidate.seconds)
        flops = count_flops(candidate)
        return dict(
            pairs_per_second=pairs / seconds,
            mfu=flops and flops / seconds / (self._peak_tflops * 1e12),
            peak_bytes=peak_bytes,
            seconds=seconds,
            quartiles=[low, high],
            flops=flops,
            machine=self._machine,
        )
