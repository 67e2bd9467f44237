"""The score of a rule with no model, against which the quick start compares its own."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from vlc_mm.datasets.scenes.world import COLOURS


def colour_only_accuracy(root: str | Path, expressions: Iterable[tuple[str, str]]) -> float:
    """Compute the expected box accuracy of picking any shape of the first colour that is named.

    Args:
        root: The folder that `write_scenes` filled.
        expressions: The path of each expression's image, and its text.
    """
    content = json.loads(Path(root, 'refcoco', 'instances.json').read_text())
    names = {image['id']: image['file_name'] for image in content['images']}
    counts = Counter((names[obj['image_id']], obj['colour']) for obj in content['annotations'])
    return fmean(
        1 / counts[Path(path).name, next(word for word in text.split() if word in COLOURS)]
        for path, text in expressions
    )
