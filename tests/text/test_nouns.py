import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlc_mm.errors import InputError, import_extra
from vlc_mm.text import nouns
from vlc_mm.text.nouns import load_parser

# Each word's part of speech, role, and the distance to its parent.
GRAMMAR = {
    'The': ('DET', 'det', 2),
    'tall': ('ADJ', 'amod', 1),
    'Man': ('NOUN', 'nsubj', 1),
    'holds': ('VERB', 'ROOT', 0),
    'Rex': ('PROPN', 'dobj', -1),
    'dog': ('NOUN', 'ROOT', 0),
    'it': ('PRON', 'nsubj', 1),
}


def words(text, spans):
    return [text[start:end] for start, end in spans]


@pytest.fixture(scope='module')
def small_model(tmp_path_factory):
    spacy = pytest.importorskip('spacy')

    @spacy.Language.component('grammar_by_table')
    def annotate(document):
        for token in document:
            token.pos_, token.dep_, offset = GRAMMAR.get(token.text, ('X', 'ROOT', 0))
            token.head = document[token.i + offset]
        return document

    pipeline = spacy.blank('en')
    pipeline.add_pipe('grammar_by_table')
    pipeline.meta.update(name='table', version='1.2.3')
    pipeline.to_disk(folder := tmp_path_factory.mktemp('spacy'))
    return str(folder)


@pytest.mark.parametrize(
    ('text', 'chunks', 'head'),
    [
        ('The Man holding a red umbrella.', ['The Man', 'a red umbrella'], 'man'),
        ('a smiling girl in striped socks', ['a smiling girl', 'striped socks'], 'girl'),
        ('tennis player white shirt', ['tennis player', 'white shirt'], 'player'),
        ('top left coffee cup', ['top left coffee cup'], 'cup'),
        ('zebra top right', ['zebra'], 'zebra'),
        ("the boy's kite over a building", ["the boy's kite", 'a building'], 'kite'),
        ('she is on a bed', ['she', 'a bed'], 'bed'),
        ('far left', [], None),
        ('', [], None),
    ],
)
def test_rules_find_chunks_and_heads(text, chunks, head):
    [parse] = load_parser('rules').parse([text])
    assert (words(text, parse.chunks), parse.head) == (chunks, head)


@given(st.lists(st.sampled_from([*'İß😀\ud800 -.', "'s", ' the ', ' red ', 'cat', ' top', 'ing'])))
def test_rules_give_ordered_spans_with_each_noun_in_a_chunk(pieces):
    text = ''.join(pieces)
    [parse] = load_parser('rules').parse([text])
    edges = [edge for span in parse.chunks for edge in span]
    assert edges == sorted(edges) and all(edge <= len(text) for edge in edges)
    for start, end in parse.nouns:
        assert text[start].isalnum()
        assert any(left <= start < end <= right for left, right in parse.chunks)


@pytest.mark.slow
def test_spacy_gives_the_subject_or_root_noun_as_head(small_model):
    parser = load_parser(small_model)
    texts = ['\ud83d The tall Man holds Rex', 'dog', 'it holds Rex', 'dog', '']
    parses = parser.parse(texts)
    assert parser.name == 'spaCy en_table 1.2.3'
    assert [parse.head for parse in parses] == ['man', 'dog', None, 'dog', None]
    assert words(texts[0], parses[0].chunks) == ['The tall Man', 'Rex']
    assert words(texts[0], parses[0].nouns) == ['Man', 'Rex']


def test_default_is_the_installed_model_or_else_announced_rules(small_model, monkeypatch, caplog):
    monkeypatch.setattr(nouns, '_DEFAULT_MODEL', 'absent_model')
    assert load_parser().name == 'simple English rules'
    assert 'spacy download' in caplog.text
    monkeypatch.setattr(nouns, '_DEFAULT_MODEL', small_model)
    monkeypatch.setattr(nouns, 'find_spec', lambda name: True)
    assert load_parser().name.startswith('spaCy')


@pytest.mark.parametrize(
    ('name', 'message'), [('absent_model', 'cannot load absent_model'), ('blank:en', 'no noun')]
)
def test_a_named_model_is_never_replaced_by_rules(name, message):
    pytest.importorskip('spacy')
    with pytest.raises(InputError, match=message):
        load_parser(name)


def test_an_absent_extra_is_told_from_a_broken_one(tmp_path, monkeypatch):
    (tmp_path / 'broken_extra.py').write_text('import its_dependency')
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"not installed.*'\.\[demo\]'.*install absent_extra\.$"):
        import_extra('absent_extra.part', 'demo')
    with pytest.raises(InputError, match=r'cannot be imported .*its_dependency'):
        import_extra('broken_extra', 'demo')
