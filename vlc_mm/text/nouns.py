"""Find noun chunks, nouns and head nouns, with spaCy or else with simple rules.

The grounding report (the paper's appendix F) and `vlc-mm draw nouns` use them.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol

from vlc_mm.errors import InputError, import_extra
from vlc_mm.text.noun_rules import Span, find_chunks_and_nouns

_DEFAULT_MODEL = 'en_core_web_sm'
_DOWNLOAD = f'python -m spacy download {_DEFAULT_MODEL}'


@dataclass(frozen=True)
class Parse:
    """The nouns of one text. A span is a `(start, end)` pair of character offsets.

    Attributes:
        chunks: The noun chunks, such as "a red hat".
        nouns: The single nouns, such as "hat".
        head: The noun that the text is about, in lower case, or None if none is found.
    """

    chunks: list[Span]
    nouns: list[Span]
    head: str | None


class Parser(Protocol):
    """Finds the nouns in texts. Its `name` tells the reader of a report which parser it is."""

    name: str

    def parse(self, texts: Sequence[str]) -> list[Parse]:
        """Return one `Parse` for each text, in order."""


class _RuleParser:
    name = 'simple English rules'

    def parse(self, texts: Sequence[str]) -> list[Parse]:
        parses = []
        for text in texts:
            chunks, nouns = find_chunks_and_nouns(text)
            # The head is the last word of the first chunk that ends in a noun.
            noun_ending_at = {end: text[start:end].lower() for start, end in nouns}
            heads = (noun_ending_at[end] for _, end in chunks if end in noun_ending_at)
            parses.append(Parse(chunks, nouns, next(heads, None)))
        return parses


class _SpacyParser:
    def __init__(self, model: str) -> None:
        spacy = import_extra('spacy', 'analysis')
        try:
            self._pipeline = spacy.load(model, exclude=['ner', 'lemmatizer'])
        except Exception as error:  # A damaged model can raise nearly anything.
            reason = str(error).strip().partition('\n')[0].partition('. ')[0]
            raise InputError(
                f'spaCy cannot load {model} ({reason}). Give an installed model ({_DOWNLOAD}), a '
                "model's folder, or 'rules'."
            ) from error
        probe = self._pipeline('the man on the left')
        has_tags = probe.has_annotation('POS') and probe.has_annotation('DEP')
        if not has_tags or probe.noun_chunks_iterator is None:
            raise InputError(
                f'The spaCy model {model} finds no noun chunks. Give one with a tagger and a '
                f"parser, such as {_DEFAULT_MODEL}, or 'rules'."
            )
        self.name = 'spaCy {lang}_{name} {version}'.format_map(self._pipeline.meta)

    def parse(self, texts: Sequence[str]) -> list[Parse]:
        distinct = list(dict.fromkeys(texts))
        # spaCy cannot encode a lone surrogate. One character for another keeps the spans true.
        encodable = (re.sub('[\ud800-\udfff]', '\ufffd', text) for text in distinct)
        parsed = map(self._parse, self._pipeline.pipe(encodable, batch_size=256))
        by_text = dict(zip(distinct, parsed, strict=True))
        return [by_text[text] for text in texts]

    @staticmethod
    def _parse(document: Any) -> Parse:
        nouns = [token for token in document if token.pos_ in ('NOUN', 'PROPN')]
        # The paper's definition. Where several tokens meet it, the first is taken.
        heads = (token.lower_ for token in nouns if token.dep_ in ('nsubj', 'ROOT'))
        chunk_spans = [(chunk.start_char, chunk.end_char) for chunk in document.noun_chunks]
        noun_spans = [(token.idx, token.idx + len(token)) for token in nouns]
        return Parse(chunk_spans, noun_spans, next(heads, None))


def load_parser(name: str | None = None) -> Parser:
    """Load a parser of nouns.

    Args:
        name: A spaCy model's name or folder, or 'rules'. None means en_core_web_sm where it is
            installed, and otherwise the rules, with a warning.

    Raises:
        InputError: If the named model cannot be loaded or cannot find noun chunks.
    """
    if name is None and not (find_spec('spacy') and find_spec(_DEFAULT_MODEL)):
        logging.getLogger(__name__).warning(
            "note: simple English rules find the nouns. For the paper's parser, run "
            f'pip install spacy && {_DOWNLOAD}'
        )
        name = 'rules'
    if name == 'rules':
        return _RuleParser()
    return _SpacyParser(_DEFAULT_MODEL if name is None else name)
