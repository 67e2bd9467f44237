"""KiloGram's reference games, in files named after their condition, such as `part+color.json`."""

import os
from collections.abc import Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.fields import check_png_name, check_text, expecting
from vlc_mm.errors import InputError
from vlc_mm.text.tangrams import make_tangram_caption

_NUM_CHOICES = 10
_COLUMNS = ('targets', 'images', 'texts')
_LAYOUT = 'lists of "targets", "images" and "texts", of one length'


def _parse_game(rows: list[tuple], where: str) -> tuple[list[str], str]:
    """Return a game's images, and the text of the first, which is its target."""
    targets, images, texts = zip(*rows, strict=True)
    if targets != (images[0],) * _NUM_CHOICES:
        raise InputError(
            f'{where} does not start a game of {_NUM_CHOICES} rows with its target first. '
            "Use KiloGram's file as it was published."
        )
    text = check_text(texts[0], where)
    names = [check_png_name(image, where) for image in images]
    return names, make_tangram_caption(text) if '#' in text else text


@FORMATS.register_module('kilogram')
class KiloGram(AnnotationFormat):
    """KiloGram's reference games, in which one text describes one of ten tangram images.

    Set `data_root` to a folder with `texts/` and `images/`, such as KiloGram's `development/`:

    ```python
    dict(type='KiloGramDataset', data_root='data/kilogram', conditions='part+color')
    ```

    Each file is named after its condition, such as `texts/part+color.json` or
    `texts/controlled/part+color_caption.json`. The part of the condition after the `+` names the
    image folder: `images/black/` or `images/color/`. The images are PNG files.

    A file has three lists of equal length: `targets`, `images` and `texts`. Each run of ten
    consecutive entries is one game. The first of the ten gives the game's text and its correct
    image. A text written as `whole#part#part` is turned into a caption with KiloGram's template.
    For example, `dog#ears#tail` becomes "a dog with ears, and a tail".
    """

    tasks = ('kilogram',)
    layout = 'KiloGram'

    def identifies_task(self, file: AnnotationFile) -> bool:
        """Look for the three lists. Only the ends of a file are sampled, so one may be missed."""
        return 'targets' in file.keys and file.keys <= set(_COLUMNS)

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a `group` of ten records for each game. The target image has place 0."""
        condition = file.path.stem.removesuffix('_caption')
        folder = os.path.join('images', condition.partition('+')[2])
        with expecting(str(file.path), _LAYOUT):
            columns = [file.json[key] for key in _COLUMNS]
            rows = list(zip(*columns, strict=True))
        for start in range(0, len(rows), _NUM_CHOICES):
            where = f'{file.path}, row {start}'
            with file.source.refusing(where, _LAYOUT):
                images, text = _parse_game(rows[start : start + _NUM_CHOICES], where)
                for position, image in enumerate(images):
                    fields = dict(subset=condition, group=f'{condition} {start}', place=position)
                    yield Record(os.path.join(folder, image), text, where, fields=fields)
