"""Time VLC-Base at 384 pixels beside each baseline, in interleaved rounds.

A ratio is the median, over the rounds, of the baseline's time over ours. docs/benchmarks.md says
what each comparison runs.
"""

import argparse
import gc
import json
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import cv2
import torch
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope
from speed_cases import decoding, loading, predicting, pretraining
from speed_cases.inputs import Setup
from speed_cases.measuring import (
    Candidate,
    compute_quartiles,
    count_flops,
    measure_peak_bytes,
    measure_peak_flops,
    time_interleaved,
)

from vlc_mm.engine.mixed_precision import choose_dtype, has_native_bf16

# The ratio that each comparison aims for.
TARGETS = {
    'pretrain': 1.8,
    'pretrain_shared': 2.4,
    'pretrain_fast': 2.6,
    'pretrain_memory': 1.6,
    'loader': 2.5,
    'ground_vs_vilt': 1.2,
    'ground_vs_dino': 15,
    'ground_many': 2.8,
    'ground_low_bits_vs_dino': 25,
    'retrieval': 1.4,
    'retrieval_late': 4,
    'decode': 20,
}
Rows = Iterator[tuple[str, dict[str, Any]]]


class Benchmark:
    """The comparisons. Each `run_` method yields `(name, row)` for those that are selected.

    Args:
        setup: The settings that all comparisons share.
        selected: The names, among `TARGETS`, of the comparisons to run.
        rounds: The number of timed rounds. If None, each comparison uses its own.
    """

    def __init__(self, setup: Setup, selected: set[str], rounds: int | None) -> None:
        self.setup = setup
        self.selected = selected
        self._rounds = rounds
        self.on_gpu = setup.device.type == 'cuda'
        self.peak_flops = measure_peak_flops(setup.device, setup.dtype)

    def time(self, candidates: list[Candidate], cpu_rounds: int) -> None:
        """Time the candidates in turn. `cpu_rounds` is the default number of rounds on a CPU."""
        rounds = self._rounds or (30 if self.on_gpu else cpu_rounds)
        warm_ups = 16 if self.on_gpu else 1  # A GPU tunes itself for each shape.
        time_interleaved(candidates, rounds, self.setup.device, warm_ups)

    def measure_costs(self, candidate: Candidate) -> dict[str, Any]:
        """Return a candidate's peak memory and FLOPs, measuring them only the first time."""
        if not candidate.costs:
            candidate.costs.update(
                peak_bytes=measure_peak_bytes(candidate, self.setup.device),
                flops=count_flops(candidate),
            )
        return candidate.costs

    def compare(self, baseline: Candidate, ours: Candidate) -> dict[str, Any]:
        """Make a table row from two candidates that were timed in the same rounds."""

        def summarise(candidate: Candidate) -> dict[str, Any]:
            low, middle, high = compute_quartiles(candidate.seconds)
            costs = self.measure_costs(candidate)
            fraction = costs['flops'] and costs['flops'] / middle / self.peak_flops
            return dict(seconds=middle, quartiles=[low, high], **costs, share_of_peak=fraction)

        low, ratio, high = compute_quartiles(
            a / b for a, b in zip(baseline.seconds, ours.seconds, strict=True)
        )
        return dict(
            ratio=ratio, quartiles=[low, high], baseline=summarise(baseline), ours=summarise(ours)
        )

    def run_pretraining(self) -> Rows:
        """Compare the time and the memory of a pretraining update."""
        if not any(name.startswith('pretrain') for name in self.selected):
            return
        pretraining.check_same_losses(self.setup)
        baseline, ours = pretraining.make_baseline(self.setup), pretraining.make_ours(self.setup)
        timed = {'pretrain': ours} if 'pretrain' in self.selected else {}
        if 'pretrain_shared' in self.selected:
            timed['pretrain_shared'] = pretraining.make_ours(self.setup, shared=True)
        if 'pretrain_fast' in self.selected:
            timed['pretrain_fast'] = pretraining.make_ours(self.setup, fast=True)
        if timed:
            self.time([baseline, *timed.values()], 5)
            yield from (
                (name, self.compare(baseline, candidate)) for name, candidate in timed.items()
            )
        if 'pretrain_memory' in self.selected:
            for candidate in (baseline, ours):
                if not candidate.seconds:
                    candidate.run(0)  # The first update makes the optimiser's state.
            before, after = (
                {'peak_bytes': self.measure_costs(s)['peak_bytes']} for s in (baseline, ours)
            )
            ratio = before['peak_bytes'] / after['peak_bytes']
            yield 'pretrain_memory', dict(ratio=ratio, baseline=before, ours=after)

    def run_loader(self) -> Rows:
        """Compare the time to load a batch on one thread."""
        if 'loader' in self.selected:
            with _one_thread():
                candidates = loading.make_candidates(self.setup)
                self.time(list(candidates), 11)
            yield 'loader', self.compare(*candidates)

    def run_grounding(self) -> Rows:
        """Compare a grounding query with ViLT and with MM-Grounding-DINO."""
        baselines = {
            'ground_vs_vilt': (predicting.make_vilt_query, 21),
            'ground_vs_dino': (predicting.make_dino_query, 5),
        }
        for name, (make_baseline, rounds) in baselines.items():
            if name in self.selected:
                baseline, ours = make_baseline(self.setup), predicting.make_our_query(self.setup)
                decoder = decoding.make_ours(self.setup, 'exact', 1)
                self.time([baseline, ours, decoder], rounds)
                fraction = 1 / self.compare(ours, decoder)['ratio']
                yield name, dict(self.compare(baseline, ours), decoding_share=fraction)

    def run_many_phrases(self) -> Rows:
        """Compare eight phrases on one image, with late fusion, with eight passes of ViLT."""
        if 'ground_many' in self.selected:
            baseline = predicting.make_vilt_query(self.setup, 8)
            ours = predicting.make_our_query(self.setup, 8, predicting.LATE_FUSION_DEPTH)
            self.time([baseline, ours], 7)
            yield 'ground_many', self.compare(baseline, ours)

    def run_low_bits(self) -> Rows:
        """Compare our query with MM-Grounding-DINO's, each in its fastest precision."""
        if 'ground_low_bits_vs_dino' not in self.selected:
            return
        floats = ['float32', *['bfloat16'] * has_native_bf16(self.setup.device.type)]
        baselines = {
            name: predicting.make_dino_query(replace(self.setup, dtype=getattr(torch, name)))
            for name in floats
        }
        precisions = [*floats, 'float16' if self.on_gpu else 'int8']
        ours = {name: predicting.make_our_query_at(self.setup, name) for name in precisions}
        if not self.on_gpu and find_spec('onnxruntime') and find_spec('onnxscript'):
            ours['ONNX Runtime'] = predicting.make_our_onnx_query(self.setup)
        self.time([*baselines.values(), *ours.values()], 7)
        baseline = min(baselines.values(), key=lambda candidate: median(candidate.seconds))
        variants = {name: self.compare(baseline, candidate) for name, candidate in ours.items()}
        fastest = max(variants.values(), key=lambda row: row['ratio'])
        seconds = {name: median(candidate.seconds) for name, candidate in baselines.items()}
        yield 'ground_low_bits_vs_dino', dict(fastest, variants=variants, baseline_seconds=seconds)

    def run_retrieval(self) -> Rows:
        """Compare the time to score one image against many captions."""
        if not any(name.startswith('retrieval') for name in self.selected):
            return
        num_captions = 1024 if self.on_gpu else 16
        baseline, ours = predicting.make_gallery_candidates(self.setup, num_captions)
        timed = {'retrieval': ours} if 'retrieval' in self.selected else {}
        if 'retrieval_late' in self.selected:
            timed['retrieval_late'] = predicting.make_late_gallery_candidate(
                self.setup, num_captions
            )
        self.time([baseline, *timed.values()], 5)
        yield from ((name, self.compare(baseline, candidate)) for name, candidate in timed.items())

    def run_decode(self) -> Rows:
        """Compare the time to decode 64 boxes from their heat maps."""
        if 'decode' in self.selected:
            baseline = decoding.make_baseline(self.setup, 64)
            push, exact = (
                decoding.make_ours(self.setup, method, 64) for method in ('push', 'exact')
            )
            self.time([baseline, push, exact], 21)
            yield 'decode', dict(self.compare(baseline, push), exact=self.compare(baseline, exact))


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    yield
    torch.set_num_threads(threads)


def _format_cells(result: dict[str, Any]) -> str:
    """Format one candidate's time, memory and fraction of peak FLOP/s, where it has them."""
    time = memory = utilisation = '-'
    if result.get('seconds'):
        low, high = result['quartiles']
        time = f'{result["seconds"]:.3g} s ±{(high - low) / 2 / result["seconds"]:.0%}'
    if result.get('peak_bytes'):
        memory = f'{result["peak_bytes"] / 1e9:.2f} GB'
    if result.get('share_of_peak'):
        utilisation = f'{result["share_of_peak"]:.0%}'
    return f'{time:>16}{memory:>10}{utilisation:>6}'


def _format_row(name: str, row: dict[str, Any]) -> str:
    spread = '{:.2f} to {:.2f}'.format(*row['quartiles']) if 'quartiles' in row else ''
    verdict = ''
    if 'target' in row:
        verdict = f'{row["target"]} {"met" if row["ratio"] >= row["target"] else "MISSED"}'
    cells = _format_cells(row['baseline']) + _format_cells(row['ours'])
    return f'{name:<24}{row["ratio"]:>7.2f}{spread:>16}  {verdict:<11}{cells}'


def _describe_hardware(device: torch.device) -> str:
    if device.type == 'cuda':
        return torch.cuda.get_device_name(device)
    file = Path('/proc/cpuinfo')
    match = re.search(r'model name\s*: (.*)', file.read_text()) if file.exists() else None
    return f'{match[1] if match else platform.processor()}, {torch.get_num_threads()} threads'


def _parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--device', type=torch.device, default='cpu')
    parser.add_argument('--only', choices=TARGETS, nargs='+', action='extend', metavar='NAME')
    parser.add_argument('--json', type=Path, metavar='FILE', help='also write the figures there')
    parser.add_argument(
        '--dtype',
        choices=['auto', 'bfloat16', 'float16', 'float32'],
        default='auto',
        help='of every model; auto is bf16 where the hardware has it, as in training',
    )
    parser.add_argument('--batch', type=int, help='pairs at once: 8 on a CPU, 32 on a GPU')
    parser.add_argument('--rounds', type=int, help="in place of each comparison's own number")
    parser.add_argument('--photos', type=Path, help='real JPEGs for the loader')
    parser.add_argument('--compile', action='store_true', help='pretrain as with compile=True')
    parser.add_argument('--tiny', action='store_true', help='try the benchmark on a tiny model')
    args = parser.parse_args()
    if args.device.type == 'cuda' and not torch.cuda.is_available():
        parser.error('There is no GPU. Leave out --device.')
    return args


def main() -> None:
    """Run the selected comparisons, printing each row as it finishes."""
    args = _parse_args()
    rows = {}
    init_default_scope('mmpretrain')
    MMLogger.get_current_instance().setLevel('ERROR')
    dtype = choose_dtype(args.dtype, args.device.type)
    hardware = _describe_hardware(args.device)
    batch = args.batch or (32 if args.device.type == 'cuda' else 8)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(VLC_MM_CACHE=folder, KINETO_LOG_LEVEL='6')
        tiny: dict = dict(arch='tiny', image_size=64) if args.tiny else {}
        setup = Setup(args.device, dtype, Path(folder), batch, args.photos, args.compile, **tiny)
        benchmark = Benchmark(setup, set(args.only or TARGETS), args.rounds)
        metadata = dict(
            hardware=hardware,
            dtype=str(dtype),
            batch=batch,
            peak_flops=benchmark.peak_flops,
            **tiny,
        )
        peak = f'{benchmark.peak_flops / 1e9:,.0f} GFLOP/s peak'
        print(f'{hardware}; torch {torch.__version__}, {dtype}; {peak}')
        columns = ''.join(f'{name:>16}{"memory":>10}{"peak":>6}' for name in ('baseline', 'ours'))
        print(f'{"":<24}{"ratio":>7}{"quartiles":>16}  {"target":<11}{columns}', flush=True)
        for case in (
            benchmark.run_pretraining,
            benchmark.run_loader,
            benchmark.run_grounding,
            benchmark.run_many_phrases,
            benchmark.run_low_bits,
            benchmark.run_retrieval,
            benchmark.run_decode,
        ):
            for name, row in case():
                rows[name] = row = dict(row, target=TARGETS[name], **metadata)
                print(_format_row(name, row))
                if 'exact' in row:
                    print(_format_row('  exact search', row['exact']))
                for variant, variant_row in row.get('variants', {}).items():
                    print(_format_row(f'  {variant}', variant_row))
                if 'decoding_share' in row:
                    print(
                        f"  decoding the box takes {row['decoding_share']:.2%} of our query's time"
                    )
                sys.stdout.flush()
                if args.json:
                    args.json.write_text(json.dumps(rows, indent=2) + '\n')
            gc.collect()


if __name__ == '__main__':
    main()
