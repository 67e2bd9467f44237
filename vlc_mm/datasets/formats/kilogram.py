"""KiloGram's reference games, in files named after their condition, such as `part+color.json`."""

import os
from collections.abc import Iterator

from vlc_mm.datasets.annotations.base import FORMATS, AnnotationFile, AnnotationFormat, Record
from vlc_mm.datasets.annotations.fields import check_png_name, check_text, expecting
from vlc_mm.errors import InputError
from vlc_mm.text.tangrams import make_tangram_caption

_NUM_CHOICES = 10


@FORMATS.register_module('kilogram')
class KiloGram(AnnotationFormat):
    """Parallel lists of `targets`, `images` and `texts`, in which ten rows make a game."""

    tasks = ('kilogram',)
    layout = 'KiloGram'

    def read(self, file: AnnotationFile) -> Iterator[Record]:
        """Yield a `group` of ten records for each game. The target image has place 0."""
        condition = file.path.stem.removesuffix('_caption')
        folder = os.path.join('images', condition.partition('+')[2])
        with expecting(str(file.path), 'lists of "targets", "images" and "texts", of one length'):
            columns = [file.json[key] for key in ('targets', 'images', 'texts')]
            rows = list(zip(*columns, strict=True))
        for start in range(0, len(rows), _NUM_CHOICES):
            where = f'{file.path}, row {start}'
            targets, images, texts = zip(*rows[start : start + _NUM_CHOICES], strict=True)
            if targets != (images[0],) * _NUM_CHOICES:
                raise InputError(
                    f'{where} does not start a game of {_NUM_CHOICES} rows with its target first. '
                    "Use KiloGram's file as it was published."
                )
            text = check_text(texts[0], where)
            text = make_tangram_caption(text) if '#' in text else text
            for position, image in enumerate(images):
                fields = dict(subset=condition, group=f'{condition} {start}', place=position)
                name = os.path.join(folder, check_png_name(image, where))
                yield Record(name, text, where, fields=fields)
