"""One reader a file format. They convert boxes to xyxy, and know nothing of pipelines."""

from collections.abc import Iterator
from pathlib import Path

from vlc_mm.datasets.readers.coco_captions import read_coco_captions
from vlc_mm.datasets.readers.mdetr import read_mdetr
from vlc_mm.datasets.readers.records import Caption, Expression
from vlc_mm.datasets.readers.refs import read_refs
from vlc_mm.datasets.readers.transvg import read_transvg
from vlc_mm.datasets.readers.user_files import read_caption_rows, read_expression_rows
from vlc_mm.errors import InputError

__all__ = ['Caption', 'Expression', 'read_captions', 'read_expressions']

_JSON_LINES = ('.jsonl', '.ndjson')


def read_captions(file: str | Path) -> Iterator[Caption]:
    path = Path(file)
    suffix = path.suffix.lower()
    if suffix == '.json':
        return read_coco_captions(path)
    if suffix in ('.csv', '.tsv', '.txt', *_JSON_LINES):
        return read_caption_rows(path)
    raise InputError(f"{path} has an unknown suffix. Give COCO's .json, or .csv, .tsv or .jsonl.")


def read_expressions(file: str | Path, split: str | None = None) -> list[Expression]:
    path = Path(file)
    suffix = path.suffix.lower()
    if suffix == '.p':
        splits = read_refs(path)
        if split is None or split not in splits:
            raise InputError(
                f'{path} has no split {split!r}. Set split to one of {sorted(splits)}.'
            )
        return splits[split]
    if split is not None:
        raise InputError(f'{path} holds one split only. Remove split={split!r} from the config.')
    if suffix in _JSON_LINES:
        return list(read_expression_rows(path))
    if suffix == '.json':
        return list(read_mdetr(path))
    if suffix == '.pth':
        return list(read_transvg(path))
    raise InputError(
        f"{path} has an unknown suffix. Give .jsonl, refs(*).p, MDETR's .json or TransVG's .pth."
    )
