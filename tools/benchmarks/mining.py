"""Measure the peak memory and the speed of mining negatives from a pool of COCO's size."""

import argparse
import resource
import sys
import time

import torch

from vlc_mm.captioning.negatives import pick_at_ranks


def main() -> int:
    """Print the time and the memory, and return 1 if the process needed 2 GB or more."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--pool', type=int, default=123_403)
    parser.add_argument(
        '--captions', type=int, default=1280, help='the hook mines 256 images at once'
    )
    args = parser.parse_args()
    pool, queries = torch.randn(args.pool, 1024), torch.randn(args.captions, 1024)
    start = time.monotonic()
    pick_at_ranks(queries, pool, torch.randint(100, 1001, (args.captions, 32)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f'{time.monotonic() - start:.1f} s, and {peak:.2f} GB for the whole process')
    return int(peak >= 2)


if __name__ == '__main__':
    sys.exit(main())
