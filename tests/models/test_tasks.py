"""The fine-tuning losses and predictions, against the same things written plainly."""

from itertools import product

import pytest
import torch
from torch.nn import functional as F

from tests.support import ARCH, VOCABULARY, sample, small_model
from vlc_mm import InputError

TEXTS = ['a red cat', 'the blue dog on the mat', 'dogs']


def cls_state(model, image, text):
    return model.encode(image[None], model.tokenize([text]).ids).text[0, 0]


def test_ranking_against_false_captions():
    model, images = small_model('VLCRetrieval', negatives=2), torch.randn(2, 3, 24, 32)
    texts = [TEXTS, ['cat', 'a dog', 'the mat']]
    samples = [sample(group[0], row, false_texts=group[1:]) for row, group in enumerate(texts)]
    losses, rank, itm = model(images, samples, 'loss'), 0, 0
    for image, group in zip(images, texts, strict=True):
        logits = torch.stack([model.itm_head(cls_state(model, image, text)) for text in group])
        rank += F.cross_entropy(logits[:, 1], torch.tensor(0)) / 2
        pair_losses = F.cross_entropy(logits, torch.tensor([1, 0, 0]), reduction='none')
        itm += (pair_losses[0] + pair_losses[1:].mean()) / 4
    torch.testing.assert_close((losses['loss_rank'], losses['loss_itm']), (rank, itm))


def test_the_hardest_false_caption_is_the_nearest(monkeypatch):
    model = small_model('VLCRetrieval', negatives=1, contrastive_head=dict(width=8), hardest=True)
    images, chosen, tokens = torch.randn(3, 3, 24, 32), [], model.tokenize(TEXTS)
    similar = model.embed_images(images) @ model.embed_texts(tokens.ids, tokens.mask).T
    nearest = similar.fill_diagonal_(-2).argmax(dim=1)
    monkeypatch.setattr(model, '_rank_candidates', lambda _, texts: chosen.extend(texts) or {})
    model(images, [sample(text, row) for row, text in enumerate(TEXTS)], 'loss')
    model(images[:1], [sample('cat', false_texts=['dog'])], 'loss')
    assert chosen == [*([TEXTS[row], TEXTS[nearest[row]]] for row in range(3)), ['cat', 'dog']]


def test_the_contrastive_loss_spares_an_images_other_captions():
    head = small_model('VLCRetrieval', contrastive_head=dict(width=8)).contrastive_head
    images, texts = torch.randn(3, 8), torch.randn(3, 8)
    loss = head.loss(images, texts, [('a', 'x'), ('a', 'y'), ('b', 'z')])
    unit = [F.normalize(side - side.mean(dim=0), dim=1) for side in (images, texts)]
    odds = (head.log_scale.exp() * unit[0] @ unit[1].T).exp()
    rivals = [[0, 2], [1, 2], [0, 1, 2]]
    terms = [m[row, row] / m[row, rivals[row]].sum() for m in (odds, odds.T) for row in range(3)]
    torch.testing.assert_close(loss, -torch.stack(terms).log().mean())
    before = head.centres.clone()
    head.loss(images * torch.nan, texts * torch.nan, [('a', 'x')] * 3)
    assert before.any() and torch.equal(head.centres, before)


def test_vqa_learns_soft_targets():
    model, image = small_model('VLCVQA', answers=['2', 'cat', 'dog']), torch.randn(1, 3, 24, 32)
    answers = ['two'] * 5 + ['a cat'] * 2 + ['unlisted'] * 3
    loss = model(image, [sample('', question='a cat', gt_answer=answers)], 'loss')['loss_vqa']
    chance, target = model.vqa_head(cls_state(model, image[0], 'a cat')).sigmoid(), [1, 0.6, 0]
    terms = [t * p.log() + (1 - t) * (1 - p).log() for p, t in zip(chance, target, strict=True)]
    torch.testing.assert_close(loss, -sum(terms))


def test_a_new_answer_list_keeps_what_the_head_knew():
    model, state = small_model('VLCVQA', answers=['2', 'cat', 'dog']), torch.randn(32)
    before = model.vqa_head(state)
    model.replace_answers(['dog', 'mat'])
    assert model.answers == ['dog', 'mat']
    torch.testing.assert_close(model.vqa_head(state)[0], before[2])
    assert model.vqa_head(state)[1].sigmoid().item() == pytest.approx(1 / 4)


def test_answer_lists_that_do_not_fit():
    state = small_model('VLCVQA', answers=['2', 'cat', 'dog']).state_dict()
    with pytest.raises(InputError, match='not the list that it was trained with'):
        small_model('VLCVQA', answers=['cat', '2', 'dog']).load_state_dict(state)
    with pytest.raises(InputError, match=r'head of 3 answers.*num_answers=3'):
        small_model('VLCVQA', answers=['cat', '2']).load_state_dict(state)
    with pytest.raises(InputError, match="lists 'cat' 2 times"):
        small_model('VLCVQA', answers=['cat', 'cat'])


def test_the_pair_method():
    model, images = small_model('VLCNLVR'), torch.randn(3, 2, 3, 24, 32)
    logits = model.logits(images, [sample(text) for text in TEXTS])
    for row, pair, text in zip(logits, images, TEXTS, strict=True):
        both = torch.cat([cls_state(model, image, text) for image in pair])
        torch.testing.assert_close(row, model.nlvr2_head(both))


@pytest.fixture
def generator(no_gradients):
    return small_model('VLCAnswerGeneration', decoder=dict(arch=ARCH, max_length=5)).eval()


def next_log_chances(model, image, question, ids):
    encoding = model.encode(image[None], model.tokenize([question]).ids)
    memory = model.decoder.remember(torch.cat([encoding.text, encoding.patches], 1), None)
    state = model.decoder(torch.tensor([[ids]]), memory)[0, 0, -1]
    return model.decoder.next_logits(state)[: len(VOCABULARY)].log_softmax(0)


def likelihood(model, image, question, answer):
    ids = model.tokenize([answer]).ids[0].tolist()
    steps = range(1, len(ids))
    return sum(next_log_chances(model, image, question, ids[:at])[ids[at]] for at in steps)


def test_the_answer_loss_and_the_choice(generator):
    images, choices = torch.randn(2, 3, 24, 32), ['cat', 'red dog', 'a blue mat', 'dogs']
    samples = [
        sample(
            '', question=TEXTS[0], gt_answer=['cat'] * 3 + ['dog'], choices=choices, gt_choice=1
        ),
        sample('', question=TEXTS[1], gt_answer=['the mat'], choices=choices[1:3]),
    ]
    weighted = [(0, 'cat', 3 / 8), (0, 'dog', 1 / 8), (0, 'red dog', 1 / 2), (1, 'the mat', 1)]
    plain = sum(w * likelihood(generator, images[row], TEXTS[row], a) for row, a, w in weighted)
    torch.testing.assert_close(generator(images, samples, 'loss')['loss_answer'], -plain / 2)
    for image, result in zip(images, generator(images, samples, 'predict'), strict=True):
        best = max(result.choices, key=lambda c: likelihood(generator, image, result.question, c))
        assert result.choices[result.pred_choice] == best


def test_a_decoder_of_other_heads_is_refused(generator):
    other = small_model(
        'VLCAnswerGeneration', decoder=dict(arch={**ARCH, 'heads': 2}, max_length=5)
    )
    with pytest.raises(InputError, match=r'Match model\.decoder\.arch'):
        other.load_state_dict(generator.state_dict())


def test_greedy_answers(generator):
    start, end = VOCABULARY.index('[CLS]'), VOCABULARY.index('[SEP]')
    generator.decoder.word_bias[end] += 1
    cases = [*product(torch.randn(3, 3, 24, 32), TEXTS)]
    samples = [sample('', question=text) for _, text in cases]
    results = generator(torch.stack([image for image, _ in cases]), samples, 'predict')
    for (image, question), ours in zip(cases, results, strict=True):
        ids = [start]
        while len(ids) < 5 and ids[-1] != end:
            chances = next_log_chances(generator, image, question, ids)
            allowed = [*range(5, len(VOCABULARY)), *[end] * (len(ids) > 1)]
            ids.append(max(allowed, key=chances.__getitem__))
        assert ours.pred_answer == generator.tokenizer.decode(ids) != ''


def test_word_patch_alignment_is_signed_by_the_match(monkeypatch):
    from vlc_mm.models.tasks import sampling
    from vlc_mm.ops.transport import compute_transport_distance

    heads = dict(mlm_head=None, mim_head=None, wpa_head=dict(type='VLCWPAHead'))
    model, images = small_model(**heads), torch.randn(3, 3, 24, 32)
    monkeypatch.setattr(sampling, 'swap_texts', lambda *_: (TEXTS, torch.tensor([1, 0, 1]) > 0))
    plain = 0
    for image, text, sign in zip(images, TEXTS, [1, -1, 1], strict=True):
        encoding = model.encode(image[None], model.tokenize([text]).ids)
        words = encoding.text[:, 1:-1]
        plain += (
            sign * compute_transport_distance(words, encoding.patches, words[..., 0].isfinite())[0]
        )
    loss = model(images, [sample(text) for text in TEXTS], 'loss')['loss_wpa']
    torch.testing.assert_close(loss, 0.1 * plain / 3)
