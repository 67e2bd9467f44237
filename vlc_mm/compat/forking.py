"""Before Python 3.12, a child may hang for good if it is forked as another thread enters Python.

A process group's threads do that just after a collective, to free its tensors, and that is when a
loader starts its workers. The fault is CPython's gh-112275.
"""

import os
import sys
import time

from mmengine.dist import is_distributed

_SETTLING_SECONDS = 0.05


def _let_threads_finish() -> None:
    if is_distributed():
        time.sleep(_SETTLING_SECONDS)


def apply() -> bool:
    if sys.version_info >= (3, 12):
        return False
    os.register_at_fork(before=_let_threads_finish)
    return True
