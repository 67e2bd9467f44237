"""Says, before any work, where a model cannot read a text as it is written."""

import warnings
from collections.abc import Sequence
from typing import Any

from vlc_mm.errors import InputError
from vlc_mm.inference.queries import Query

_AT_ONCE = 4096
_MOST_NAMED = 10


def _shown(text: str) -> str:
    return repr(text if len(text) <= 60 else f'{text[:25]} ... {text[-30:]}')


def _warn(messages: list[str], others: str) -> None:
    if len(messages) > _MOST_NAMED:
        messages = [*messages[:_MOST_NAMED], f'{len(messages) - _MOST_NAMED} more texts {others}.']
    for message in messages:
        warnings.warn(message, stacklevel=1)


def truncate_texts(model: Any, queries: Sequence[Query]) -> dict[str, str]:
    """For each text that is too long, the part that fits. An empty text is refused."""
    places = {q.text or '': f'{q.where}: the' if q.where else 'The' for q in reversed(queries)}
    texts, most = [*dict.fromkeys(q.text or '' for q in queries)], model.backbone.max_text_length
    unknown_id, cuts, too_long, unknown = model.tokenizer.unknown_id, {}, [], []
    for text in texts:
        if text.encode(errors='replace').decode() != text:
            raise InputError(f'{places[text]} text {_shown(text)} is not Unicode. Give UTF-8.')
    for start in range(0, len(texts), _AT_ONCE):
        part = texts[start : start + _AT_ONCE]
        tokens = model.tokenizer(part, most)
        truncated = set(tokens.truncated)
        rows = zip(part, tokens.ids.tolist(), tokens.offsets.tolist(), strict=True)
        for row, (text, ids, spans) in enumerate(rows):
            if not (end := max(stop for _, stop in spans)):
                raise InputError(f'{places[text]} text is empty. Write one.')
            if row in truncated:
                cuts[text] = text[:end]
                too_long.append(
                    f"{places[text]} text is longer than the model's {most} tokens, and is cut to "
                    f'{_shown(cuts[text])}.'
                )
            if words := [
                text[a:b] for i, (a, b) in zip(ids, spans, strict=True) if i == unknown_id
            ]:
                listed = _shown(', '.join(dict.fromkeys(words)))
                unknown.append(f'{places[text]} model does not know {listed} in {_shown(text)}.')
    _warn(too_long, 'are cut')
    _warn(unknown, 'have words that the model does not know')
    return cuts
