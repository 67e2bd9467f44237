import pytest
from transformers import AutoTokenizer

from tests.support import VOCABULARY, from_hub
from vlc_mm import InputError
from vlc_mm.text import WordPieceTokenizer
from vlc_mm.text.directions import can_mirror, swap_left_right

BERT = 'google-bert/bert-base-uncased'


@pytest.mark.slow
def test_equals_transformers_by_name_folder_and_file(tmp_path):
    vocabulary = from_hub(BERT, 'vocab.txt')
    theirs = AutoTokenizer.from_pretrained(BERT)
    theirs.save_pretrained(tmp_path)
    texts = ["A Café's snowboarder, mid-air!", '猫 on a mat', 'word ' * 60]
    expected = theirs(texts, padding=True, truncation=True, max_length=40)
    for source in (BERT, str(tmp_path), vocabulary):
        tokens = WordPieceTokenizer.load(source)(texts, 40)
        assert tokens.ids.tolist() == expected.input_ids
        assert tokens.mask.tolist() == expected.attention_mask
        assert tokens.truncated == [2]


def test_words_and_offsets(tmp_path):
    (tmp_path / 'vocab.txt').write_text('\r\n'.join(VOCABULARY))
    tokens = WordPieceTokenizer.load(str(tmp_path))(['Cats playing', 'a'], 40)
    assert tokens.word_ids.tolist() == [[-1, 0, 0, 1, 1, -1], [-1, 0, -1, -1, -1, -1]]
    assert tokens.offsets[0, 1:5].tolist() == [[0, 3], [3, 4], [5, 9], [9, 12]]


def test_unusable_tokenizers(tmp_path):
    for source in (tmp_path, tmp_path / 'absent'):
        with pytest.raises(InputError, match=r'folder that holds vocab\.txt'):
            WordPieceTokenizer.load(str(source))
    (tmp_path / 'vocab.txt').write_text('[PAD]\n[UNK]\n[CLS]\n[SEP]\ncat')
    with pytest.raises(InputError, match=r'lacks \[MASK\]'):
        WordPieceTokenizer.load(str(tmp_path))


@pytest.mark.parametrize(
    ('text', 'mirrored'),
    [
        ('man on the left, right of the dog', 'man on the right, left of the dog'),
        ('LEFT-most Rightmost topleft', 'RIGHT-most Leftmost topright'),
        ('bright upright lamp', 'bright upright lamp'),
        ('clock on the right near two dogs', 'clock on the left near two dogs'),
        ('two cows, number 42', 'two cows, number 42'),
        ('second from right', 'second from left'),
    ],
)
def test_mirroring(text, mirrored):
    assert can_mirror(text)
    assert (swap_left_right(text), swap_left_right(mirrored)) == (mirrored, text)


@pytest.mark.parametrize(
    'text',
    ["donut at 3 o'clock", 'right behind the dog', 'guy on rt', 'east lemon', 'leftover pizza',
     'second elephant', '左边的人', 'boy onthe leftt', 'man on irght', 'laft cat', 'orange at 2',
     'cookie 900', 'mug on 300 side', 'plate near 4 clock', 'bowl 2 00', 'pizza 1030', 'cup 9oclok',
     'banana 3', 'lime 4olcock', 'apple at three',
     'the cup right beneath the lamp', 'cat right on top of it'],
)  # fmt: skip
def test_texts_that_a_swap_would_not_keep_true(text):
    assert not can_mirror(text)
