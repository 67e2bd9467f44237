"""The report's rows, with the most valuable first, since time may run out."""

from typing import NamedTuple

BASELINES = ('baseline', 'vilt', 'dino')


class Row(NamedTuple):
    """One measurement.

    Attributes:
        job: 'pretrain', 'ground', 'retrieval' or 'loader'.
        variant: A way to do the job: one of ours, or one of `BASELINES`.
        batch: The number of image-text pairs at once.
    """

    job: str
    variant: str
    batch: int

    @property
    def name(self) -> str:
        """The row's name in the report, such as 'pretrain_eager_128'."""
        return f'{self.job}_{self.variant}_{self.batch}'


def plan_rows(on_gpu: bool) -> list[Row]:
    """List the rows for a GPU, or the same ones with small batches for a rehearsal on the CPU."""
    # `shipped` is the micro-batch of vlc_base_pretrain.py, and RetrievalLoop's `pairs_at_once`.
    quarter, half, shipped, double = (32, 64, 128, 256) if on_gpu else (2, 4, 8, 16)
    return [
        Row('pretrain', 'eager', shipped),
        Row('pretrain', 'baseline', half),
        Row('ground', 'ours', 1),
        Row('ground', 'vilt', 1),
        Row('retrieval', 'ours', shipped),
        Row('retrieval', 'baseline', shipped),
        Row('pretrain', 'compiled', shipped),
        Row('ground', 'dino', 1),
        Row('pretrain', 'eager', quarter),
        Row('pretrain', 'compiled', double),
        Row('pretrain', 'baseline', shipped),
        Row('pretrain', 'eager', half),
        Row('pretrain', 'compiled', half),
        Row('pretrain', 'eager', double),
        Row('pretrain', 'shared', shipped),
        Row('loader', 'ours', 64),
        Row('loader', 'baseline', 64),
    ]
