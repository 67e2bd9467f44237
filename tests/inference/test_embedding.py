"""Features of images alone and of texts alone, against the models run plainly."""

from pathlib import Path

import mmpretrain as mm
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from tests.composition.examples import tiny_config, tiny_model
from tests.shelf import CONFIGS, write_checkpoint
from tests.support import small_siglip, small_vilt, write_lines
from vlc_mm import InputError, Predictor
from vlc_mm.apis import load_config
from vlc_mm.datasets.images import read_bgr

pytestmark = pytest.mark.usefixtures('desk', 'no_gradients')

PHOTOS = [f'photos/{number}.jpg' for number in range(1, 6)]
TEXTS = ['red', 'the blue circle on the left', 'a square']


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=2e-5, rtol=1e-4)


def pixels_of(predictor, path):
    resized = predictor._batcher.inference_model.resize(read_bgr(path))
    return predictor.model.data_preprocessor({'inputs': resized[None]})['images']


@pytest.mark.parametrize('task', ['pretrain', 'grounding', 'vqa', 'generation', 'nlvr'])
def test_batches_equal_the_encoder_on_one_input_at_a_time(task):
    predictor = Predictor(f'{task}.pth', batch_size=2)
    features, model = predictor.embed(PHOTOS, TEXTS, patches=True), predictor.model
    assert (features.image_paths, features.texts, features.joint_space) == (PHOTOS, TEXTS, False)
    for row, photo in enumerate(PHOTOS):
        states = model.encode(pixels_of(predictor, photo)).patches[0]
        assert_close(features.patch_features[row], states.view(*model.backbone.grid, -1))
        assert_close(features.image_features[row], states.mean(dim=0))
    for vector, text in zip(features.text_features, TEXTS, strict=True):
        assert_close(vector, model.backbone.encode_text(model.tokenize(text).ids)[0].mean(dim=0))


def test_a_contrastive_head_gives_the_vectors_that_search_uses(scenes):
    file = write_checkpoint('head.pth', 'retrieval', scenes, **{'model.contrastive_head': {}})
    predictor = Predictor(file)
    features, model = predictor.embed(PHOTOS, TEXTS), predictor.model
    images = torch.cat([pixels_of(predictor, photo) for photo in PHOTOS])
    assert features.joint_space and features.patch_features is None
    assert_close(features.image_features, model.embed_images(images))
    tokens = model.tokenize(TEXTS)
    assert_close(features.text_features, model.embed_texts(tokens.ids, tokens.mask))


@pytest.mark.slow
def test_siglip_gives_the_embeddings_of_transformers():
    siglip, predictor = small_siglip(Path('siglip')), Predictor('./siglip')
    features = predictor.embed(PHOTOS, TEXTS, patches=True)
    ids = predictor.model.tokenize(TEXTS)
    ids = F.pad(ids.ids.masked_fill(~ids.mask, 1)[:, 1:], (0, 12), value=1)[:, :12]
    expected = siglip(ids, torch.cat([pixels_of(predictor, photo) for photo in PHOTOS]))
    assert_close(features.image_features, expected.image_embeds)
    assert_close(features.text_features, expected.text_embeds)
    zero_shot = predictor.ground(PHOTOS[0], TEXTS[0]).score
    assert_close((features.patch_features[0] @ features.text_features[0]).max(), zero_shot)


@pytest.mark.slow
def test_images_of_several_shapes_get_what_they_get_alone():
    small_vilt('QuestionAnswering', Path('vilt'))
    predictor = Predictor('./vilt')
    together = predictor.embed(PHOTOS[:2], patches=True)
    for row in range(2):
        alone = predictor.embed(PHOTOS[row], patches=True)
        _, rows, columns, _ = alone.patch_features.shape
        assert_close(together.image_features[row], alone.image_features[0])
        assert_close(together.patch_features[row, :rows, :columns], alone.patch_features[0])
        assert np.isfinite(together.patch_features[row]).sum() == alone.patch_features.size
    assert np.isnan(together.patch_features).any()


def test_a_captioner_gives_its_retrievers_vectors():
    predictor = Predictor('captioner.pth')
    features = predictor.embed(PHOTOS[0], 'Word1 word2.', patches=True)
    patches, vector = predictor.model.encode_images(pixels_of(predictor, PHOTOS[0]))
    assert_close(features.image_features, vector)
    assert_close(features.patch_features.reshape(patches.shape), patches)
    assert_close(features.text_features, predictor.model.embed_captions([('word1', 'word2')]))


def test_a_classifier_has_image_features_only(scenes):
    model = tiny_model('classification', scenes).eval()
    config = load_config(tiny_config('classification')).pretty_text
    torch.save({'state_dict': model.state_dict(), 'meta': {'cfg': config}}, 'classifier.pth')
    predictor = Predictor('classifier.pth')
    assert predictor.embed(PHOTOS).image_features.shape == (5, model.backbone.width)
    with pytest.raises(InputError, match='never been trained on text'):
        predictor.embed(texts='red')


def test_an_unreadable_image_never_shifts_the_rows_of_a_list():
    predictor, image = Predictor('grounding.pth'), Image.open(PHOTOS[1])
    expected = predictor.embed(PHOTOS).image_features
    Path(PHOTOS[0]).write_text('not a photo')
    with pytest.warns(UserWarning, match='1.jpg'):
        listed = predictor.embed([PHOTOS[0], image, np.array(image)])
        folder = predictor.embed('photos')
    assert np.isnan(listed.image_features[0]).all()
    assert_close(listed.image_features[1:], expected[[1, 1]])
    assert folder.image_paths == PHOTOS[1:]
    assert_close(folder.image_features, expected[1:])


def test_the_command_writes_a_file_that_numpy_reads(command):
    write_lines(Path('pairs.jsonl'), [dict(image=PHOTOS[i], caption=TEXTS[i]) for i in range(3)])
    Path('texts.txt').write_text('\r\n'.join(TEXTS[1:]) + '\r\n\r\n', 'utf-16')
    expected = Predictor('vqa.pth').embed(PHOTOS[:3], TEXTS, patches=True)
    for texts in ('--texts pairs.jsonl', '--text red --texts texts.txt'):
        command(f'embed vqa.pth pairs.jsonl {texts} --patches --out features.npz')
        saved = np.load('features.npz', allow_pickle=False)
        assert saved['texts'].tolist() == TEXTS and saved['format_version'] == 1
        for name in ('image_features', 'patch_features', 'text_features'):
            assert_close(saved[name], getattr(expected, name))


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('--out f.npz', 'nothing to embed'),
        ('photos --out f.pt', 'End its name with .npz'),
        ('photos "a red circle" --out f.npz', 'put --text before'),
        ('--text red --patches --out f.npz', 'need images'),
        ('--text red --text " " --out f.npz', 'Text 2 is empty'),
        ('--texts missing.txt --out f.npz', 'missing.txt cannot be read'),
    ],
)
def test_mistakes(command, arguments, message):
    assert message in command(f'embed vqa.pth {arguments}', status=2)[1][-1]
    assert not Path('f.npz').exists()


@pytest.mark.parametrize('task', ['pretrain', 'grounding', 'nlvr', 'captioner'])
def test_mmpretrains_feature_extractor_agrees(task):
    photos = [np.array(Image.open(photo)) for photo in PHOTOS[:2]]
    expected = Predictor(f'{task}.pth').embed(photos, patches=True)
    extractor = mm.FeatureExtractor(str(CONFIGS[task]), pretrained=f'{task}.pth')
    bgr = [photo[..., ::-1].copy() for photo in photos]
    vectors = torch.stack([vector for (vector,) in extractor(bgr, batch_size=2)])
    assert_close(vectors, expected.image_features)
    [(patches,), _] = extractor(bgr, stage='backbone')
    assert_close(patches.permute(1, 2, 0), expected.patch_features[0])
