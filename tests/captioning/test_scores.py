"""Caption scores, against pycocoevalcap and its published values."""

import gc
import json
import shutil
import sys
import types
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.cider.cider_scorer import CiderScorer, precook
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from vlc_mm.captioning.scores.cider import CiderD
from vlc_mm.captioning.scores.coco import compute_caption_scores
from vlc_mm.captioning.vocabulary import Vocabulary, split_caption
from vlc_mm.cli import main

SENTENCE = st.lists(st.sampled_from('abcde'), min_size=1, max_size=9)
REFERENCES = st.lists(SENTENCE, min_size=1, max_size=4)
needs_java = pytest.mark.skipif(not shutil.which('java'), reason='Java is not installed')


@pytest.mark.slow
def test_the_published_scores(real_data, capsys):
    files = [str(real_data / f'caption-scores/{n}.json') for n in ('predictions', 'references')]
    assert main(['score-captions', *files, '--json']) == 0
    official = dict(CIDEr=0.49289, Bleu_1=0.5682, Bleu_2=0.35764, Bleu_3=0.21417, Bleu_4=0.12878)
    official['ROUGE_L'] = 0.39879
    assert json.loads(capsys.readouterr().out) == pytest.approx(official, abs=1e-5)


@given(st.lists(st.tuples(SENTENCE, REFERENCES), min_size=1, max_size=6))
def test_every_score_equals_pycocoevalcaps(cases):
    candidates = {image: [' '.join(caption)] for image, (caption, _) in enumerate(cases)}
    references = {image: [*map(' '.join, texts)] for image, (_, texts) in enumerate(cases)}
    expected = [
        Cider().compute_score(references, candidates)[0],
        *Bleu(4).compute_score(references, candidates)[0],
    ]
    expected.append(Rouge().compute_score(references, candidates)[0])
    assert [*compute_caption_scores(*zip(*cases, strict=True)).values()] == pytest.approx(
        expected, abs=1e-7
    )


@given(st.lists(REFERENCES, min_size=4, max_size=4), st.lists(SENTENCE, min_size=4, max_size=4))
def test_the_reward_takes_its_frequencies_from_the_corpus(corpus, captions):
    scorer, images = CiderScorer(), [1, 0, 0, 1]
    for caption, image in zip(captions, images, strict=True):
        scorer += ' '.join(caption), [*map(' '.join, corpus[image])]
    # It counts the images by its own pairs, so there are as many of those as in the corpus.
    ngram_sets = (
        {ngram for words in texts for ngram in precook(' '.join(words))} for texts in corpus
    )
    scorer.document_frequency = Counter(ngram for ngrams in ngram_sets for ngram in ngrams)
    ours = CiderD(corpus).score(captions, corpus[:2], images)
    np.testing.assert_allclose(ours, scorer.compute_cider(), atol=1e-9)


def test_empty_captions_score_nothing():
    corpus = [[['a', 'b']], [['c']]]
    assert CiderD(corpus).score([[], []], corpus).tolist() == [0, 0]


@needs_java
def test_words_equal_the_java_tokenizers_on_real_captions(real_data):
    annotations = json.loads((real_data / 'caption-scores/references.json').read_text())[
        'annotations'
    ]
    expected = PTBTokenizer().tokenize({'all': annotations})['all']
    ours = [' '.join(split_caption(annotation['caption'])) for annotation in annotations]
    differing = [(a, b) for a, b in zip(ours, expected, strict=True) if a != b]
    print(len(differing), 'of', len(annotations), *differing, sep='\n')
    assert len(differing) <= len(annotations) / 1000


def test_accents_and_control_characters():
    assert split_caption('Cafe\u0301\x00') == ('caf\u00e9',)


def test_the_vocabulary_has_the_words_seen_more_than_five_times():
    vocabulary = Vocabulary.from_captions(['A dog.'] * 6 + ['cat'] * 5, 5)
    assert vocabulary.words == ['a', 'dog']
    assert vocabulary.decode([*vocabulary.encode(['dog', 'cat']), 0, 2]) == ['dog', '<unk>']


@pytest.fixture
def score(tmp_path, capsys):
    def score(predictions, *flags):
        annotations = [dict(image_id=1, caption='a red dog'), dict(image_id=2, caption='two cats')]
        images = [dict(id=2, file_name='cats.jpg')]
        (tmp_path / 'r.json').write_text(json.dumps(dict(annotations=annotations, images=images)))
        rows = [dict(image_id=image, caption=text) for image, text in predictions]
        (tmp_path / 'p.json').write_text(json.dumps(rows))
        status = main(
            ['score-captions', str(tmp_path / 'p.json'), str(tmp_path / 'r.json'), *flags]
        )
        return status, *capsys.readouterr()

    return score


@pytest.mark.parametrize(
    ('second', 'message'),
    [
        ((3, 'x'), 'image 3 has no reference'),
        (('1', 'x'), 'image 1 has a caption already'),
        ((2, ' . '), 'the caption of image 2 is empty'),
        ((2, None), 'the caption of image 2 is empty'),
        ((2, 7), 'Expected {"image_id"'),
    ],
)
def test_a_bad_prediction_is_named(score, second, message):
    status, out, error = score([(1, 'a dog'), second])
    assert (status, out) == (2, '') and 'p.json, record 1: ' in error and message in error


def test_images_without_a_prediction_are_counted(score):
    status, out, error = score([(1.0, 'A red dog.')])
    assert status == 0 and 'ROUGE_L 1.0000' in out and '1 image(s) have no prediction' in error


@pytest.mark.slow
@needs_java
@pytest.mark.extended
def test_meteor(score):
    _, out, _ = score([(1, 'a red dog'), (2, 'two cats')], '--meteor', '--json')
    assert json.loads(out)['METEOR'] == 1


@pytest.mark.filterwarnings('ignore::pytest.PytestUnraisableExceptionWarning')
def test_a_java_that_fails_does_not_hang(score, tmp_path, monkeypatch):
    (tmp_path / 'java').write_text('#!/bin/sh\nexit 1\n')
    (tmp_path / 'java').chmod(0o755)
    monkeypatch.setenv('PATH', str(tmp_path))
    status, _, error = score([(2, 'A cat')], '--meteor')
    gc.collect()
    assert status == 2 and 'METEOR failed' in error


def test_spice_is_called_as_pycocoevalcap_expects(score, monkeypatch):
    """The real one downloads CoreNLP."""

    class Spice:
        def compute_score(self, references, candidates):
            assert (references, candidates) == ({0: ['two cats']}, {0: ['a cat']})
            return 0.25, []

    monkeypatch.setattr(shutil, 'which', str)
    monkeypatch.setitem(
        sys.modules, 'pycocoevalcap.spice.spice', types.SimpleNamespace(Spice=Spice)
    )
    assert 'SPICE   0.2500' in score([('cats.jpg', 'A cat')], '--spice')[1]
    monkeypatch.setitem(sys.modules, 'pycocoevalcap.spice.spice', None)
    assert 'pip install pycocoevalcap' in score([(2, 'A cat')], '--spice')[2]
