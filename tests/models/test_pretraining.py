import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.models import plain
from tests.support import HEADS, sample, small_model
from vlc_mm import InputError
from vlc_mm.models.tasks.sampling import PretrainingNoise, pair_with_negatives, swap_texts

TEXTS = ['a red cat', 'the blue dogs playing on the left mat', 'cats', 'a dog on a mat', 'red mats']


def batch():
    samples = [sample(text, i, false_text=TEXTS[i - 1]) for i, text in enumerate(TEXTS)]
    return torch.randn(len(samples), 3, 24, 32), samples


def head(name, **options):
    return {name: {**HEADS[name], **options}}


ALIGNED = dict(backbone=dict(fusion_depth=1), negatives=2, stem_contrastive_head=dict(width=8))
VARIANTS = {
    'paper': {},
    'shared pass': dict(shared_pass=True),
    'release': dict(
        backbone=dict(embedding='release'),
        **head('mlm_head', whole_word=True, transform=True),
        **head('mim_head', norm_pix=True),
        **head('itm_head', pooler=True),
    ),
    'checkpointed': dict(backbone=dict(with_cp=True)),
    'reweighted': {**head('mim_head', loss_weight=0.25), **head('itm_head', loss_weight=3.0)},
    'fast': dict(
        backbone=dict(fusion_depth=1), shared_pass=True, **head('mim_head', decode_ratio=0.3)
    ),
    'no MIM': dict(mim_head=None),
    'no MLM': dict(mlm_head=None, shared_pass=True),
    'no ITM': dict(itm_head=None),
    'ITM alone': dict(mlm_head=None, mim_head=None),
    'negatives': dict(negatives=3, **head('itm_head', swap_ratio=0.3)),
    'negatives in a shared pass': dict(negatives=1, shared_pass=True),
    'negatives and ITM alone': dict(negatives=2, mlm_head=None, mim_head=None),
    'aligned stems': dict(ALIGNED, stem_contrastive_head=dict(width=8, loss_weight=0.5)),
    'aligned stems in a shared pass': dict(ALIGNED, shared_pass=True),
}


@pytest.mark.parametrize('options', VARIANTS.values(), ids=VARIANTS)
def test_fast_path_equals_the_equations(options):
    model = small_model(**options).double()
    images, samples = batch()
    torch.manual_seed(3)
    noise = PretrainingNoise.draw(samples, 40, 12, fixed=False)
    assert 0 < (noise.swap < 0.5).sum() < len(samples)
    torch.manual_seed(3)
    fast = {k: v for k, v in model.loss(images.double(), samples).items() if 'loss' in k}
    expected = plain.pretraining_losses(model, images.double(), samples, noise)
    torch.testing.assert_close(fast, expected, atol=1e-10, rtol=0)
    torch.testing.assert_close(
        plain.gradients(model, sum(fast.values())),
        plain.gradients(model, sum(expected.values())),
        atol=1e-10,
        rtol=0,
    )


@pytest.mark.parametrize('shared_pass', [False, True])
def test_bf16_stays_close_to_fp32(shared_pass):
    model, (images, samples), results = small_model(shared_pass=shared_pass), batch(), []
    for enabled in (False, True):
        torch.manual_seed(3)
        with torch.autocast('cpu', torch.bfloat16, enabled):
            loss = model.parse_losses(model.loss(images, samples))[0]
        results.append(
            (loss, torch.cat([g.flatten() for g in plain.gradients(model, loss).values()]))
        )
    (loss, gradient), (half_loss, half_gradient) = results
    assert 0 < abs(half_loss - loss) < 0.05
    assert torch.cosine_similarity(gradient, half_gradient, dim=0) > 0.99


def test_the_fast_path_does_less_arithmetic():
    def flops(run):
        with FlopCounterMode(display=False) as counter:
            torch.manual_seed(3)
            run()
        return counter.get_total_flops()

    images, samples = batch()
    for item in samples:
        item.text = item.false_text = TEXTS[1]
    model, shared = small_model(), small_model(shared_pass=True)
    noise = PretrainingNoise.draw(samples, 40, 12, fixed=False)
    slow = flops(lambda: plain.pretraining_losses(model, images, samples, noise))
    assert flops(lambda: shared.loss(images, samples)) < flops(lambda: model.loss(images, samples))
    assert flops(lambda: model.loss(images, samples)) < 0.75 * slow


def test_a_batch_with_no_masked_token_still_reaches_every_weight():
    model = small_model(**head('mlm_head', mask_ratio=1e-9))
    logs = model.loss(*batch())
    assert logs['loss_mlm'] == 0
    assert all(
        g.isfinite().all() for g in plain.gradients(model, model.parse_losses(logs)[0]).values()
    )


@torch.no_grad()
def test_validation_masks_depend_on_the_sample_alone():
    model, (images, samples) = small_model().eval(), batch()
    together = [item.objectives for item in model.predict(images, samples)]
    alone = [model.predict(images[i, None], [s])[0].objectives for i, s in enumerate(samples)]
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=0)
    expected = plain.pretraining_losses(
        model, images, samples, PretrainingNoise.draw(samples, 40, 12, True)
    )
    for name in ('mlm', 'mim', 'itm'):
        losses = torch.tensor([loss for item in together for loss in item[name]['losses']])
        torch.testing.assert_close(losses.mean(), expected[f'loss_{name}'])


def test_negatives_from_the_batch_are_never_of_the_same_image():
    samples = [sample(f'{index % 3} caption {index}', index % 3) for index in range(1500)]
    texts, matched = swap_texts(samples, PretrainingNoise.draw(samples, 1, 1, False), 0.5)
    assert matched.float().mean() == pytest.approx(0.5, abs=0.04)
    assert [t[0] == s.text[0] for t, s in zip(texts, samples, strict=True)] == matched.tolist()
    one_image = samples[::3]
    with pytest.warns(UserWarning, match='no other image'):
        assert swap_texts(one_image, PretrainingNoise.draw(one_image, 1, 1, False), 0.5)[1].all()


def test_in_batch_negatives_skip_an_images_other_captions_and_copies_of_its_own():
    samples = [sample('a', 0), sample('b', 0), sample('a', 1), sample('c', 2)]
    pairs = pair_with_negatives(samples, 1).T.tolist()
    assert pairs == [[0, 3], [1, 3], [2, 3], [3, 0]]
    model = small_model(negatives=1)
    with pytest.warns(UserWarning, match='too few different images'):
        logs = model.loss(torch.randn(2, 3, 24, 32), samples[:2])
    assert logs['loss_itm'].isfinite()


@torch.no_grad()
def test_validation_is_the_same_with_and_without_negatives():
    aligned, paper = small_model(**ALIGNED).eval(), small_model(backbone=ALIGNED['backbone']).eval()
    paper.load_state_dict(aligned.state_dict(), strict=False)
    images, samples = batch()
    scores = [[s.objectives for s in model.predict(images, samples)] for model in (aligned, paper)]
    assert scores[0] == scores[1]


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(negatives=True), 'whole number'),
        (dict(negatives=1, itm_head=None), 'only to ITM'),
        (dict(ALIGNED, backbone={}), 'needs late fusion'),
        (dict(ALIGNED, negatives=0), 'in-batch negatives'),
    ],
)
def test_negatives_that_cannot_work(options, message):
    with pytest.raises(InputError, match=message):
        small_model(**options)


def test_bad_settings():
    with pytest.raises(InputError, match='no objective'):
        small_model(mlm_head=None, mim_head=None, itm_head=None)
    with pytest.raises(InputError, match='decode_ratio is 0'):
        small_model(**head('mim_head', decode_ratio=0))
    with pytest.raises(InputError, match='mask_ratio is 15'):
        small_model(**head('mlm_head', mask_ratio=15))
