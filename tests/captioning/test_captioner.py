"""The captioner on a toy vocabulary, where every caption can be listed."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch.nn.utils import parameters_to_vector

from tests.support import from_hub, jitter
from vlc_mm import InputError
from vlc_mm.captioning import generation, negatives
from vlc_mm.captioning.scores.cider import CiderD
from vlc_mm.captioning.vocabulary import Vocabulary

LENGTH, WORDS = 3, ['red', 'dog']
REFERENCES = [['red dog', 'dog'], ['red red'], ['dog dog red']]
# Tokens 2 and 3 are the words. A caption that fills the length has no end.
CAPTIONS = [[*w, 0][:LENGTH] for n in range(1, LENGTH + 1) for w in product([2, 3], repeat=n)]
RESNET = dict(stem_channels=4, base_channels=4, num_stages=1, strides=(1,), dilations=(1,))


def toy(stage='reinforce', **options):
    model = MODELS.build(
        dict(
            type='SelfRetrievalCaptioner',
            stage=stage,
            image_encoder=dict(type='ResNetFeatures', depth=18, **RESNET),
            retriever=dict(type='GRURetriever', width=6, word_width=4),
            decoder=dict(width=5, drop_rate=0.0),
            vocab_size=7,
            max_length=LENGTH,
            **options,
        )
    )
    model.vocabulary = Vocabulary(WORDS)
    model.cider = CiderD([[*text.split(), '<end>'] for text in texts] for texts in REFERENCES)
    return jitter(model, 0.5)


def samples():
    return [
        DataSample(gt_caption=texts, metainfo=dict(img_path=f'{row}.jpg'))
        for row, texts in enumerate(REFERENCES)
    ]


def reference_log_prob(model, features, ids, generating=True):
    """The decoder's equations for one caption of one image `(P, C)`."""
    d = model.decoder
    total = 0
    values = d.values(torch.nn.functional.layer_norm(features, [4])).relu()
    attention_state = language_state = (torch.zeros(5), torch.zeros(5))
    for time, (last, token) in enumerate(zip([0, *ids], ids, strict=False)):
        word = d.words.weight[last]
        attention_state = d.attention_lstm(
            torch.cat([language_state[0], values.mean(0), word]), attention_state
        )
        attention = d.attend(torch.tanh(d.keys(values) + d.query(attention_state[0]))).softmax(0)
        language_state = d.language_lstm(
            torch.cat([(attention * values).sum(0), attention_state[0]]), language_state
        )
        possible = ([2, 3, 0] if time else [2, 3]) if generating else [0, 1, 2, 3]
        total = total + d.output(language_state[0])[possible].log_softmax(0)[possible.index(token)]
    return total


def gradient(model, loss):
    return parameters_to_vector(torch.autograd.grad(loss, [*model.decoder.parameters()]))


@pytest.mark.parametrize('reward', [dict(baseline='greedy'), dict(baseline='others')], ids=str)
@pytest.mark.parametrize('unlabelled', [False, True])
def test_reinforce_agrees_with_enumeration(reward, unlabelled):
    model = toy(reward=dict(reward, alpha=4.0, samples=4096), margin=0.5)
    images_per_sample = 2 if unlabelled else 1
    features, batch = torch.randn(3, images_per_sample, 2, 4), samples()
    for row, sample in enumerate(batch if unlabelled else []):
        sample.set_metainfo(dict(unlabelled_path=f'u{row}.jpg'))
    flat, expected = features.flatten(0, 1), 0
    images = model.retriever.embed_images(flat)
    for (row, image), ids in product(enumerate(flat), CAPTIONS):
        words = model.vocabulary.decode(ids)
        similarities = (model.embed_captions([words]) @ images.T)[0].tolist()
        positive = similarities.pop(row)
        total_reward = -4.0 * max(0, 0.5 - positive + max(similarities))
        if row % images_per_sample == 0:
            references = [[*text.split(), '<end>'] for text in REFERENCES[row // images_per_sample]]
            total_reward += model.cider.score([words + ['<end>'] * (ids[-1] == 0)], [references])[0]
        expected = expected + reference_log_prob(model, image, ids).exp() * total_reward / len(flat)
    # Evenly spread draws leave far less noise than random ones, so a small bias would show.
    even = torch.quasirandom.SobolEngine(LENGTH, scramble=True, seed=0).draw(4096)
    model._draw_uniforms = lambda *_: even.expand(len(flat), -1, -1)
    exact = gradient(model, -expected)
    estimate = gradient(model, model(None, batch, 'loss', features)['loss_reinforce'])
    print(f'relative error {(estimate - exact).norm() / exact.norm():.3f}')
    assert (estimate - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize('seed', range(3))
def test_decoding_against_exhaustive_search(no_gradients, seed):
    torch.manual_seed(seed)
    model, features = jitter(toy(), 1.0), torch.randn(4, 2, 4)
    step, start = model.decoder.make_step(features, 4), torch.zeros(4, 1, dtype=torch.long)
    beams, scores = generation.beam_search(step, start, LENGTH, len(CAPTIONS))
    for image, sequences, sequence_scores in zip(features, beams, scores, strict=True):
        log_probs = torch.stack([reference_log_prob(model, image, ids) for ids in CAPTIONS])
        assert log_probs.exp().sum() == pytest.approx(1, abs=1e-5)
        torch.testing.assert_close(sequence_scores, log_probs.sort(descending=True).values)
        best = CAPTIONS[log_probs.argmax()]
        assert sequences[0, : len(best)].tolist() == best
    greedy, log_probs = generation.greedy_search(step, start, LENGTH)
    for image, [ids], [log_prob] in zip(features, greedy.tolist(), log_probs, strict=True):
        ids = ids[: [*ids, 0].index(0) + 1]
        torch.testing.assert_close(log_prob, reference_log_prob(model, image, ids))
        for at in range(len(ids)):
            alternatives = [
                reference_log_prob(model, image, [*ids[:at], t]) for t in [2, 3, 0][: 2 + bool(at)]
            ]
            assert reference_log_prob(model, image, ids[: at + 1]) == max(alternatives)
    assert (generation.beam_search(step, start, LENGTH, 1)[1] >= log_probs - 1e-6).all()


@pytest.mark.parametrize('repeats', [True, False])
def test_beam_search_with_a_length_penalty_against_exhaustive_search(no_gradients, repeats):
    model, features = jitter(toy(), 1.0), torch.randn(2, 2, 4)
    all_captions = [[*w, 0][:5] for n in range(1, 6) for w in product([2, 3], repeat=n)]
    trigrams = [[*zip(ids, ids[1:], ids[2:], strict=False)] for ids in all_captions]
    allowed = [
        ids for ids, t in zip(all_captions, trigrams, strict=True) if repeats or len({*t}) == len(t)
    ]
    step, start = model.decoder.make_step(features, 4), torch.zeros(2, 1, dtype=torch.long)
    beams, _ = generation.beam_search(step, start, 5, 64, 1.0, repeats)
    for image, sequences in zip(features, beams.tolist(), strict=True):
        ranked = sorted(allowed, key=lambda ids: -reference_log_prob(model, image, ids) / len(ids))
        assert sequences[: len(ranked)] == [[*ids, 0, 0, 0][:5] for ids in ranked]


def test_a_loop_does_not_evict_a_likelier_ending():
    def step(tokens, state):
        probabilities = torch.tensor([0.3, 0.35, 0.35] if state else [0.0, 0.6, 0.4])
        return probabilities.log().expand(*tokens.shape, -1), (tokens[..., None],)

    sequences, total = generation.beam_search(step, torch.zeros(1, 1, dtype=torch.long), 6, 2)
    assert sequences[0, 0].tolist() == [1, 0, 0, 0, 0, 0]
    assert total[0, 0].exp().item() == pytest.approx(0.6 * 0.3)


def test_an_impossible_token_is_never_drawn():
    scores = torch.tensor([0, 0.5, 0, 0.5, 0]).log().expand(1, 2, -1)
    assert generation.sample_tokens(scores, torch.tensor([[0, 1 - 2**-24]])).tolist() == [[3, 1]]


def test_the_likelihood_loss_and_scheduled_sampling():
    model, features = toy('mle', scheduled_sampling=1.0), torch.randn(3, 1, 2, 4)
    batch = samples()
    batch[1].gt_caption = ['a red']
    targets = [(0, [2, 3, 0]), (0, [3, 0]), (1, [1, 2, 0]), (2, [3, 3, 2])]
    plain = (
        -sum(reference_log_prob(model, features[row, 0], ids, False) for row, ids in targets) / 11
    )
    torch.testing.assert_close(model(None, batch, 'loss', features)['loss_mle'], plain)
    model.progress = 1.0
    assert not torch.isclose(model(None, batch, 'loss', features)['loss_mle'], plain)
    torch.testing.assert_close(model.eval()(None, batch, 'loss', features)['loss_mle'], plain)


def test_the_retrieval_loss_is_the_hardest_negatives_hinge():
    model, features = toy('retrieval_frozen'), torch.randn(3, 1, 2, 4)
    images, terms = model.retriever.embed_images(features[:, 0]), []
    for row, texts in enumerate(REFERENCES):
        for text in texts:
            similarities = (model.embed_captions([text.split()]) @ images.T)[0].tolist()
            terms.append(max(0, 0.2 - similarities.pop(row) + max(similarities)))
    loss = model(None, samples(), 'loss', features)['loss_retrieval']
    assert loss.item() == pytest.approx(sum(terms) / 4)


def test_negatives_are_of_the_same_pool_and_never_the_image_itself():
    pool = negatives.ImagePools(['a', 'b', 'a', 'c', 'a', 'a'], torch.ones(6, 1), pool_size=3)
    negative_mask = pool.compute_hinges(torch.ones(6, 1), torch.arange(6), 1.0).int().tolist()
    assert (negative_mask[0], negative_mask[4]) == ([0, 1, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0])


@given(st.integers(1, 200_000))
def test_a_small_pool_scales_the_ranks(pool):
    first, last = negatives.scale_rank_range((100, 1000), pool)
    assert min(2, pool) <= first <= last <= max(min(2, pool), round(pool / 10))
    assert ((first, last) == (100, 1000)) or pool < 10_000


def test_mining_in_chunks_equals_a_full_sort(monkeypatch):
    monkeypatch.setattr(negatives, '_MAX_SIMILARITIES', 12_000 * 7)
    queries, pool = torch.randn(20, 8).double(), torch.randn(12_000, 8).double()
    ranks = torch.randint(100, 1001, (20, 9))
    order = (queries @ pool.T).argsort(dim=1, descending=True)
    assert torch.equal(negatives.pick_at_ranks(queries, pool, ranks), order.gather(1, ranks - 1))


@pytest.mark.slow
def test_real_resnet_weights_equal_torchvisions(no_gradients):
    import torchvision
    from safetensors.torch import load_file

    reference, images = torchvision.models.resnet18().eval(), torch.randn(2, 3, 64, 96)
    reference.load_state_dict(load_file(from_hub('timm/resnet18.a1_in1k', 'model.safetensors')))
    ours = MODELS.build(dict(type='ResNetFeatures', depth=18, pretrained='resnet18.a1_in1k'))
    ours.init_weights()
    expected = torch.nn.Sequential(*[*reference.children()][:-2])(images).flatten(2).mT
    ours.train()
    torch.testing.assert_close(ours(images), expected)
    deeper = MODELS.build(dict(type='ResNetFeatures', depth=34, pretrained='timm/resnet18.a1_in1k'))
    with pytest.raises(InputError, match='does not fit a ResNet-34'):
        deeper.init_weights()


def test_resnet_weights_in_mmpretrains_layout(tmp_path):
    classifier = jitter(
        MODELS.build(
            dict(
                type='ImageClassifier',
                backbone=dict(type='ResNet', depth=18, out_indices=(0,), **RESNET),
            )
        )
    )
    torch.save({'state_dict': classifier.state_dict()}, tmp_path / 'a.pth')
    ours = MODELS.build(
        dict(type='ResNetFeatures', depth=18, pretrained=str(tmp_path / 'a.pth'), **RESNET)
    )
    ours.init_weights()
    torch.testing.assert_close(ours.resnet.state_dict(), classifier.backbone.state_dict())
