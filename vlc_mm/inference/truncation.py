"""Check all texts before a model runs, and truncate those that are too long for it."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from vlc_mm.errors import InputError
from vlc_mm.inference.queries import Query

_CHUNK_SIZE = 4096
_MAX_WARNINGS = 10


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else f'{text[:25]} ... {text[-30:]}')


def _warn(messages: list[str], predicate: str) -> None:
    """Warn with the first messages, and count the rest as "N more texts `predicate`"."""
    for message in messages[:_MAX_WARNINGS]:
        warnings.warn(message, stacklevel=1)
    if len(messages) > _MAX_WARNINGS:
        warnings.warn(f'{len(messages) - _MAX_WARNINGS} more texts {predicate}.', stacklevel=1)


def _tokenize(model: Any, texts: list[str]) -> Iterator[tuple[list[int], list, bool]]:
    """Yield each text's token IDs, their (start, end) in characters, and whether it was cut."""
    for start in range(0, len(texts), _CHUNK_SIZE):
        tokens = model.tokenizer(texts[start : start + _CHUNK_SIZE], model.backbone.max_text_length)
        is_cut = [row in tokens.truncated for row in range(len(tokens.ids))]
        yield from zip(tokens.ids.tolist(), tokens.offsets.tolist(), is_cut, strict=True)


def truncate_texts(model: Any, queries: Sequence[Query]) -> dict[str, str]:
    """Warn of the texts that are too long for a model, or have words outside its vocabulary.

    Returns:
        For each text that is too long, the beginning that fits.

    Raises:
        InputError: If a text has no tokens, or is not valid Unicode.
    """
    first_queries: dict[str, Query] = {}
    for query in queries:
        first_queries.setdefault(text := query.text or '', query)
        if text.encode(errors='replace').decode() != text:
            raise InputError(query.locate(f'The text {_quote(text)} is not Unicode. Give UTF-8.'))
    texts = list(first_queries)
    limit, unknown_id = model.backbone.max_text_length, model.tokenizer.unknown_id
    truncated, too_long, unknown = {}, [], []
    for text, (ids, spans, is_cut) in zip(texts, _tokenize(model, texts), strict=True):
        locate = first_queries[text].locate
        if not (prefix := text[: max(end for _, end in spans)]):
            raise InputError(locate('The text is empty. Write one.'))
        if is_cut:
            truncated[text] = prefix
            problem = f"The text is longer than the model's {limit} tokens"
            too_long.append(locate(f'{problem}, and is cut to {_quote(prefix)}.'))
        if words := [text[a:b] for i, (a, b) in zip(ids, spans, strict=True) if i == unknown_id]:
            names = ', '.join(dict.fromkeys(words))
            unknown.append(locate(f'The model does not know {_quote(names)} in {_quote(text)}.'))
    _warn(too_long, 'are cut')
    _warn(unknown, 'have words that the model does not know')
    return truncated
