"""Times VLC-Base at 384 pixels beside each baseline, in interleaved rounds.

A ratio is the median, over the rounds, of the baseline's time over ours. docs/benchmarks.md says
what each side does.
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
from pathlib import Path
from typing import Any

import cv2
import torch
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope
from speed_cases import decoding, loading, predicting, pretraining
from speed_cases.inputs import Setup
from speed_cases.measuring import Side, flops, interleave, peak_bytes, product_peak, quartiles

from vlc_mm.engine.mixed_precision import choose_dtype

TARGETS = {
    'pretrain': 1.8,
    'pretrain_shared': 2.4,
    'pretrain_memory': 1.6,
    'loader': 2.5,
    'ground_vs_vilt': 1.2,
    'ground_vs_dino': 15,
    'retrieval': 1.4,
    'decode': 20,
}
Rows = Iterator[tuple[str, dict[str, Any]]]


class Bench:
    def __init__(self, setup: Setup, wanted: set[str], rounds: int | None) -> None:
        self.setup, self.wanted, self._rounds = setup, wanted, rounds
        self.on_gpu = setup.device.type == 'cuda'
        self.peak = product_peak(setup.device, setup.dtype)

    def time(self, sides: list[Side], cpu_rounds: int) -> None:
        rounds = self._rounds or (30 if self.on_gpu else cpu_rounds)
        warm_ups = 16 if self.on_gpu else 1  # A GPU tunes itself for each shape.
        interleave(sides, rounds, self.setup.device, warm_ups)

    def costs(self, side: Side) -> dict[str, Any]:
        """Kept with the side, since a comparison's baseline may serve another too."""
        if not side.costs:
            side.costs.update(peak_bytes=peak_bytes(side, self.setup.device), flops=flops(side))
        return side.costs

    def compared(self, theirs: Side, own: Side) -> dict[str, Any]:
        def facts(side: Side) -> dict[str, Any]:
            (low, median, high), costs = quartiles(side.seconds), self.costs(side)
            share = costs['flops'] and costs['flops'] / median / self.peak
            return dict(seconds=median, quartiles=[low, high], **costs, share_of_peak=share)

        low, ratio, high = quartiles(
            a / b for a, b in zip(theirs.seconds, own.seconds, strict=True)
        )
        return dict(ratio=ratio, quartiles=[low, high], baseline=facts(theirs), ours=facts(own))

    def pretraining(self) -> Rows:
        if not any(name.startswith('pretrain') for name in self.wanted):
            return
        pretraining.require_same_losses(self.setup)
        theirs, own = pretraining.baseline(self.setup), pretraining.ours(self.setup)
        timed = {'pretrain': own} if 'pretrain' in self.wanted else {}
        if 'pretrain_shared' in self.wanted:
            timed['pretrain_shared'] = pretraining.ours(self.setup, shared=True)
        if timed:
            self.time([theirs, *timed.values()], 5)
            yield from ((name, self.compared(theirs, side)) for name, side in timed.items())
        if 'pretrain_memory' in self.wanted:
            for side in (theirs, own):
                if not side.seconds:
                    side.run(0)  # The first update makes the optimiser's state.
            before, after = ({'peak_bytes': self.costs(s)['peak_bytes']} for s in (theirs, own))
            ratio = before['peak_bytes'] / after['peak_bytes']
            yield 'pretrain_memory', dict(ratio=ratio, baseline=before, ours=after)

    def loader(self) -> Rows:
        if 'loader' in self.wanted:
            with _one_thread():
                sides = loading.sides(self.setup)
                self.time([*sides], 11)
            yield 'loader', self.compared(*sides)

    def grounding(self) -> Rows:
        rivals = {
            'ground_vs_vilt': (predicting.vilt_query, 21),
            'ground_vs_dino': (predicting.dino_query, 5),
        }
        for name, (rival, rounds) in rivals.items():
            if name in self.wanted:
                theirs, own = rival(self.setup), predicting.our_query(self.setup)
                decoder = decoding.ours(self.setup, 'exact', 1)
                self.time([theirs, own, decoder], rounds)
                share = 1 / self.compared(own, decoder)['ratio']
                yield name, dict(self.compared(theirs, own), decoding_share=share)

    def retrieval(self) -> Rows:
        if 'retrieval' in self.wanted:
            sides = predicting.gallery(self.setup, 1024 if self.on_gpu else 16)
            self.time([*sides], 5)
            yield 'retrieval', self.compared(*sides)

    def decode(self) -> Rows:
        if 'decode' in self.wanted:
            theirs = decoding.baseline(self.setup, 64)
            push, exact = (decoding.ours(self.setup, method, 64) for method in ('push', 'exact'))
            self.time([theirs, push, exact], 21)
            yield 'decode', dict(self.compared(theirs, push), exact=self.compared(theirs, exact))


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    yield
    torch.set_num_threads(threads)


def _cells(side: dict[str, Any]) -> str:
    low, high = side.get('quartiles', (0, 0))
    time = (
        side.get('seconds') and f'{side["seconds"]:.3g} s ±{(high - low) / 2 / side["seconds"]:.0%}'
    )
    memory = side.get('peak_bytes') and f'{side["peak_bytes"] / 1e9:.2f} GB'
    share = side.get('share_of_peak') and f'{side["share_of_peak"]:.0%}'
    return f'{time or "-":>16}{memory or "-":>10}{share or "-":>6}'


def _line(name: str, row: dict[str, Any]) -> str:
    spread = '{:.2f} to {:.2f}'.format(*row['quartiles']) if 'quartiles' in row else ''
    verdict = (
        f'{row["target"]} {"met" if row["ratio"] >= row["target"] else "MISSED"}'
        if 'target' in row
        else ''
    )
    sides = _cells(row['baseline']) + _cells(row['ours'])
    return f'{name:<16}{row["ratio"]:>7.2f}{spread:>16}  {verdict:<11}{sides}'


def _hardware(device: torch.device) -> str:
    if device.type == 'cuda':
        return torch.cuda.get_device_name(device)
    file = Path('/proc/cpuinfo')
    named = re.search(r'model name\s*: (.*)', file.read_text()) if file.exists() else None
    return f'{named[1] if named else platform.processor()}, {torch.get_num_threads()} threads'


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--device', type=torch.device, default='cpu')
    parser.add_argument('--only', choices=TARGETS, nargs='+', action='extend', metavar='NAME')
    parser.add_argument('--json', type=Path, metavar='FILE', help='also write the figures there')
    parser.add_argument(
        '--dtype',
        choices=['auto', 'bfloat16', 'float16', 'float32'],
        default='auto',
        help='of both sides; auto is bf16 where the hardware has it, as in training',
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
    args, rows = _arguments(), {}
    init_default_scope('mmpretrain')
    MMLogger.get_current_instance().setLevel('ERROR')
    dtype, hardware = choose_dtype(args.dtype, args.device.type), _hardware(args.device)
    batch = args.batch or (32 if args.device.type == 'cuda' else 8)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(VLC_MM_CACHE=folder, KINETO_LOG_LEVEL='6')
        tiny: dict = dict(arch='tiny', side=64) if args.tiny else {}
        setup = Setup(args.device, dtype, Path(folder), batch, args.photos, args.compile, **tiny)
        bench = Bench(setup, set(args.only or TARGETS), args.rounds)
        facts = dict(
            hardware=hardware, dtype=str(dtype), batch=batch, peak_flops=bench.peak, **tiny
        )
        print(
            f'{hardware}; torch {torch.__version__}, {dtype}; {bench.peak / 1e9:,.0f} GFLOP/s peak'
        )
        columns = ''.join(f'{side:>16}{"memory":>10}{"peak":>6}' for side in ('baseline', 'ours'))
        print(f'{"":<16}{"ratio":>7}{"quartiles":>16}  {"target":<11}{columns}', flush=True)
        for case in (
            bench.pretraining,
            bench.loader,
            bench.grounding,
            bench.retrieval,
            bench.decode,
        ):
            for name, row in case():
                rows[name] = row = dict(row, target=TARGETS[name], **facts)
                print(_line(name, row))
                if 'exact' in row:
                    print(_line('  exact search', row['exact']))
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
