"""One reader a file format. They convert boxes to xyxy, and know nothing of pipelines."""

from pathlib import Path

from vlc_mm.datasets.readers.mdetr import read_mdetr
from vlc_mm.datasets.readers.records import Expression
from vlc_mm.datasets.readers.refs import read_refs
from vlc_mm.datasets.readers.text_files import JSON_LINES, outer_json_keys, read_json_lines
from vlc_mm.datasets.readers.transvg import read_transvg
from vlc_mm.datasets.readers.user_files import CAPTION_NAMES, read_expression_rows
from vlc_mm.errors import InputError

__all__ = ['Expression', 'read_expressions', 'recognise_task']


def recognise_task(path: Path) -> str:
    """'grounding', 'nlvr2', 'questions', 'winoground' or 'captions', by suffix and keys."""
    suffix = path.suffix.lower()
    if suffix in ('.p', '.pth'):
        return 'grounding'
    if suffix not in ('.json', *JSON_LINES) or not path.is_file():
        return 'captions'
    if suffix in JSON_LINES:
        try:
            keys = set(next(read_json_lines(path), ('', {}))[1])
        except InputError:
            return 'captions'  # Its reader will say what is wrong.
    else:
        keys = outer_json_keys(path)
        keys -= set() if 'images' in keys else {'bbox', 'phrases'}
    own = suffix in JSON_LINES
    if 'left_url' in keys or (own and {'images', 'label'} <= keys):
        return 'nlvr2'
    if {'caption_0', 'image_1'} <= keys:
        return 'winoground'
    # VQAv2's files with their answers are also a corpus of captions, and are checked as one.
    if 'question' in keys and ('choices' in keys or (own and not keys & set(CAPTION_NAMES))):
        return 'questions'
    return 'grounding' if keys & {'bbox', 'phrases'} else 'captions'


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
    if suffix in JSON_LINES:
        return list(read_expression_rows(path))
    if suffix == '.json':
        return list(read_mdetr(path))
    if suffix == '.pth':
        return list(read_transvg(path))
    raise InputError(
        f"{path} has an unknown suffix. Give .jsonl, refs(*).p, MDETR's .json or TransVG's .pth."
    )
