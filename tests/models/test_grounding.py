import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from tests.models import plain
from tests.support import sample, small_model
from vlc_mm import InputError
from vlc_mm.ops import decode_boxes


def pixel_overlap(box, size):
    pixels = torch.zeros(1, *size, dtype=torch.float64)
    pixels[:, box[1] : box[3], box[0] : box[2]] = 1
    return torch.nn.functional.adaptive_avg_pool2d(pixels, (3, 4)).flatten()


def test_loss_and_gradients_equal_the_equations():
    model = small_model('VLCGrounding').double()
    images = torch.randn(3, 3, 24, 32, dtype=torch.float64)
    a, b, c = [3, 5, 40, 31], [50, 0, 64, 48], [0, 20, 30, 48]
    phrases = dict(phrase_spans=[[2, 10], [14, 17], [14, 17]], phrase_bboxes=np.array([a, b, c]))
    samples = [
        sample('the cat', size=(96, 64), gt_bboxes=np.array([a])),
        sample('a red cats on mat', size=(48, 64), **phrases),
        sample('dog', size=(48, 64), gt_bboxes=[c], phrase_spans=[[0, 3]], phrase_bboxes=[b]),
    ]
    # [CLS] a red cat ##s on mat: only the rows named here are supervised.
    boxes_by_row = [{0: [a]}, {2: [a], 3: [a], 4: [a], 6: [b, c]}, {0: [c], 1: [b]}]
    terms = []
    for image, item, rows in zip(images, samples, boxes_by_row, strict=True):
        text, _, patches = plain.encode(model.backbone, image, model.tokenize([item.text]).ids[0])
        for row, boxes in rows.items():
            target = torch.stack([pixel_overlap(box, item.ori_shape) for box in boxes]).amax(0)
            p = torch.sigmoid(2 * torch.cosine_similarity(text[row, None], patches))
            terms.append(-(target * p.log() + (1 - target) * (1 - p).log()))
    expected, loss = torch.cat(terms).mean(), model.loss(images, samples)['loss_affinity']
    torch.testing.assert_close(loss, expected, atol=1e-7, rtol=0)
    torch.testing.assert_close(
        plain.gradients(model, loss), plain.gradients(model, expected), atol=1e-7, rtol=0
    )
    assert not list(model.head.parameters())


def test_a_learned_scale_and_dice_equal_their_equations():
    head = dict(scale=7.0, learn_scale=True, dice_weight=0.5)
    model, box = small_model('VLCGrounding', head=head).double(), [3, 5, 40, 31]
    image = torch.randn(3, 24, 32, dtype=torch.float64)
    text, _, patches = plain.encode(model.backbone, image, model.tokenize(['the cat']).ids[0])
    cosines, target = torch.cosine_similarity(text[:1], patches), pixel_overlap(box, (96, 64))
    p = torch.sigmoid(model.head.log_scale.exp() * cosines)
    dice = 1 - (2 * (p * target).sum() + 1) / (p.sum() + target.sum() + 1)
    expected = 0.5 * dice - (target * p.log() + (1 - target) * (1 - p).log()).mean()
    samples = [sample('the cat', size=(96, 64), gt_bboxes=np.array([box]))]
    loss = model.loss(image[None], samples)['loss_affinity']
    torch.testing.assert_close(loss, expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(
        plain.gradients(model, loss), plain.gradients(model, expected), atol=1e-6, rtol=0
    )
    # The decoder sees the probabilities that the loss saw.
    model.head.activation = 'sigmoid'
    grid = model.head.search_grid(cosines.view(1, 3, 4), (12, 16))
    torch.testing.assert_close(grid.flatten(), p.detach().float())


def test_a_checkpoint_keeps_its_activation_unless_the_config_names_one():
    state = small_model('VLCGrounding', head=dict(activation='rescaled')).state_dict()
    for head, expected in ((None, 'rescaled'), (dict(activation='relu'), 'relu')):
        model = small_model('VLCGrounding', head=head)
        model.load_state_dict(state)
        assert model.head.activation == expected
    model, fresh = small_model('VLCGrounding'), small_model('VLCGrounding')
    model.load_state_dict(fresh.state_dict())
    assert model.head.activation == 'trimmed'


@torch.no_grad()
def test_predictions_are_in_the_original_pixels():
    model, image = small_model('VLCGrounding').eval(), torch.randn(1, 3, 24, 32)
    [result] = model.predict(image, [sample('a red cat', size=(240, 64), phrase_spans=[[2, 9]])])
    text, _, patches = plain.encode(model.backbone, image[0], model.tokenize(['a red cat']).ids[0])
    maps = torch.cosine_similarity(text[:, None], patches, dim=-1).view(-1, 3, 4)
    boxes = decode_boxes(torch.stack([maps[0], maps[2:4].mean(0)]), (24, 32)) * torch.tensor(
        [2, 10] * 2
    )
    torch.testing.assert_close(result.pred_affinity, maps[0])
    torch.testing.assert_close(torch.cat([result.pred_bboxes, result.pred_phrase_bboxes]), boxes)
    assert result.pred_masks.shape == (1, 240, 64)


def test_zooming_sharpens_what_a_perfect_model_finds():
    image = torch.zeros(1, 3, 96, 128)
    image[..., 59:77, 83:108] = 1
    truth = torch.zeros(192, 256, dtype=torch.bool)
    truth[118:154, 166:216] = True
    scores = []
    for zoom in (None, 2):
        model = small_model('VLCGrounding', zoom=zoom, head=dict(step=1))
        model.affinity = lambda images, *_: (
            2 * torch.nn.functional.avg_pool2d(images[:, :1], 16) - 1
        )
        [result] = model.predict(image, [sample('cat', size=(192, 256))])
        mask = result.pred_masks[0]
        box = box_iou(result.pred_bboxes, torch.tensor([[166.0, 118, 216, 154]])).item()
        scores.append(np.array([box, (mask & truth).sum() / (mask | truth).sum()]))
    assert (scores[1] > scores[0] + 0.05).all()
    assert (scores[1] > 0.8).all()


def test_bad_input():
    with pytest.raises(InputError, match=r'0\.jpg has no text'):
        small_model('VLCGrounding').predict(torch.zeros(1, 3, 24, 32), [sample(' ')])
    with pytest.raises(InputError, match='decoding method'):
        small_model('VLCGrounding', head=dict(method='best'))


def test_several_boxes_a_crowd_and_no_box_are_targets():
    model = small_model('VLCGrounding').double()
    images = torch.randn(3, 3, 24, 32, dtype=torch.float64)
    a, b, none = [3, 5, 40, 31], [50, 0, 64, 48], np.zeros((0, 4))
    samples = [
        sample('cat', size=(48, 64), gt_bboxes=np.array([a, b])),
        sample('dog', size=(48, 64), gt_bboxes=none),
        sample('mat', size=(48, 64), gt_bboxes=none, crowd_bboxes=np.array([b])),
    ]
    first, second = pixel_overlap(a, (48, 64)), pixel_overlap(b, (48, 64))
    terms = []
    for image, item, target in zip(images, samples, [first.max(second), 0, second], strict=True):
        text, _, patches = plain.encode(model.backbone, image, model.tokenize([item.text]).ids[0])
        p = torch.sigmoid(2 * torch.cosine_similarity(text[:1], patches))
        terms.append(-(target * p.log() + (1 - target) * (1 - p).log()).mean())
    for rows in (slice(0, 3), slice(1, 2)):
        loss = model.loss(images[rows], samples[rows])['loss_affinity']
        torch.testing.assert_close(loss, torch.stack(terms[rows]).mean(), atol=1e-7, rtol=0)
    assert model.count_targets(samples) == 3


def test_a_checkpoint_carries_its_threshold_unless_the_config_sets_one():
    trained, plain_model = small_model('VLCGrounding'), small_model('VLCGrounding')
    trained.calibrate(0.3, knows_absence=True)
    for options, expected in (({}, 0.3), (dict(min_score=0.9), 0.9)):
        model = small_model('VLCGrounding', head=dict(step=1), **options).eval()
        model.load_state_dict(trained.state_dict())
        [result] = model.predict(torch.randn(1, 3, 24, 32), [sample('cat', size=(48, 64))])
        assert (result.min_score, model.knows_absence) == (expected, True)
        peak = torch.sigmoid(2 * result.pred_score)
        torch.testing.assert_close(result.pred_instance_scores[:1], peak, atol=0.03, rtol=0)
    trained.load_state_dict(plain_model.state_dict())
    assert (trained.min_score, trained.knows_absence) == (None, False)
