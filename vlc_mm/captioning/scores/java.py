"""METEOR and SPICE, which only pycocoevalcap's Java programs compute."""

import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module

from vlc_mm.captioning.vocabulary import References, Words
from vlc_mm.errors import InputError

JAVA_SCORES = ('METEOR', 'SPICE')


def compute_java_score(name: str, captions: Sequence[Words], references: References) -> float:
    """Compute a score over a whole test set with pycocoevalcap.

    Args:
        name: 'METEOR' or 'SPICE'.
        captions: One tokenized caption for each image.
        references: The tokenized references of each image.

    Raises:
        InputError: If pycocoevalcap or Java is missing, or the scorer fails.
    """
    try:
        module = import_module(f'pycocoevalcap.{name.lower()}.{name.lower()}')
    except ImportError:
        raise InputError(f'{name} needs pycocoevalcap: pip install pycocoevalcap') from None
    if not shutil.which('java'):
        raise InputError(f'{name} needs Java. Install it, and put `java` on the PATH.')
    candidates = {index: [' '.join(words)] for index, words in enumerate(captions)}
    targets = {index: [' '.join(words) for words in row] for index, row in enumerate(references)}
    scorer = None
    try:
        with redirect_stdout(sys.stderr):
            scorer = getattr(module, name.capitalize())()
            return float(scorer.compute_score(targets, candidates)[0])
    except Exception as error:  # A download or a Java process can fail in any way.
        raise InputError(
            f"pycocoevalcap's {name} failed ({type(error).__name__}: {error}). Check that Java "
            'runs; SPICE also downloads CoreNLP at its first use.'
        ) from error
    finally:
        # METEOR fails with its lock held, and its destructor would wait for it for ever.
        if (lock := getattr(scorer, 'lock', None)) and lock.locked():
            lock.release()
