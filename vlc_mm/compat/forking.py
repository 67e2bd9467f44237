"""Works around a hang of forked processes before Python 3.12 (CPython's gh-112275).

A child may hang forever if it is forked while another thread enters Python. A process group's
threads do that just after a collective, to free its tensors, and that is when a data loader starts
its workers. vlc_mm's distributed runs call `delay_forks`. Other people's runs are left alone.
"""

import os
import sys
import time
from functools import cache

_FORK_DELAY_SECONDS = 0.05


@cache
def delay_forks() -> None:
    """From now on, pause before each fork so that other threads can finish. Acts only once."""
    if sys.version_info < (3, 12):
        os.register_at_fork(before=lambda: time.sleep(_FORK_DELAY_SECONDS))
