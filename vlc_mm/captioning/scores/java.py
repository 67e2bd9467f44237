"""METEOR and SPICE, which only pycocoevalcap's Java programs compute."""

import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module

from vlc_mm.captioning.scores.cider import Words
from vlc_mm.errors import InputError

JAVA_SCORES = {'METEOR': 'Meteor', 'SPICE': 'Spice'}


def java_score(
    name: str, captions: Sequence[Words], references: Sequence[Sequence[Words]]
) -> float:
    try:
        module = import_module(f'pycocoevalcap.{name.lower()}.{name.lower()}')
    except ImportError:
        raise InputError(f'{name} needs pycocoevalcap: pip install pycocoevalcap') from None
    if not shutil.which('java'):
        raise InputError(f'{name} needs Java. Install it, and put `java` on the PATH.')
    given = {index: [' '.join(words)] for index, words in enumerate(captions)}
    wanted = {index: [*map(' '.join, own)] for index, own in enumerate(references)}
    scorer = None
    try:
        with redirect_stdout(sys.stderr):
            scorer = getattr(module, JAVA_SCORES[name])()
            return float(scorer.compute_score(wanted, given)[0])
    except Exception as error:  # A download or a Java process can fail in any way.
        raise InputError(
            f"pycocoevalcap's {name} failed ({type(error).__name__}: {error}). Check that Java "
            'runs; SPICE also downloads CoreNLP at its first use.'
        ) from error
    finally:
        # METEOR fails with its lock held, and its destructor would wait for it for ever.
        if (lock := getattr(scorer, 'lock', None)) and lock.locked():
            lock.release()
