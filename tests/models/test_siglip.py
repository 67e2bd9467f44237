"""The SigLIP backbone, against transformers' own model."""

import shutil

import numpy as np
import pytest
import torch
from mmpretrain.registry import MODELS
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer

from tests import exported
from tests.support import assert_near, from_hub, jitter, sample, small_siglip
from vlc_mm import InputError, Predictor, apis, load_model
from vlc_mm.checkpoints import read_checkpoint

NAME = 'google/siglip-base-patch16-224'


@pytest.fixture
def published(desk):
    """transformers' model, which is also in the folder `siglip`."""
    return small_siglip(desk / 'siglip')


@torch.no_grad()
def compute_zero_shot_map(model, tokenizer_file, photo, text):
    """Pooling a single patch gives that patch's vector."""
    side, length = model.config.vision_config.image_size, model.config.text_config
    resized = Image.open(photo).convert('RGB').resize((side, side), Image.Resampling.BICUBIC)
    pixels = torch.from_numpy(np.array(resized)).permute(2, 0, 1)[None] / 127.5 - 1
    patches = model.vision_model.head(model.vision_model(pixels).last_hidden_state[0, :, None])
    ids = Tokenizer.from_file(str(tokenizer_file)).encode(text).ids
    ids += [1] * (length.max_position_embeddings - len(ids))
    return torch.cosine_similarity(patches, model.text_model(torch.tensor([ids])).pooler_output)


def build_with_fusion(task='VLCGrounding', **backbone):
    """A model with fusion blocks, started from the folder `siglip`."""
    towers = load_model('siglip').backbone.tower_sizes
    encoder = dict(type='SigLIPEncoder', towers=towers, img_size=32, fusion_width=8, mlp_width=8)
    model = MODELS.build(dict(type=task, backbone={**encoder, **backbone}))
    model.load_state_dict(read_checkpoint('siglip'), strict=False)
    return model.eval()


def test_untrained_it_gives_siglips_own_map_with_or_without_fusion_blocks(published):
    texts = ['the red cat', 'dog']
    torch.save(build_with_fusion().state_dict(), 'fresh.pth')
    for source in ('siglip', 'fresh.pth'):
        for text, result in zip(
            texts, Predictor(source).ground('photos/1.jpg', texts), strict=True
        ):
            expected = compute_zero_shot_map(
                published, 'siglip/tokenizer.json', 'photos/1.jpg', text
            )
            assert_near(torch.from_numpy(result.affinity).flatten(), expected)


def test_a_model_trained_from_it_does_not_inherit_its_activation(published):
    assert load_model('siglip').head.activation == 'peaks'
    assert build_with_fusion().head.activation == 'trimmed'


@pytest.mark.slow
def test_the_published_model_gives_its_own_map_by_name(desk):
    from transformers import SiglipModel

    from_hub(NAME, 'model.safetensors')
    result = Predictor(NAME).ground('photos/1.jpg', 'The red circle!')
    reference = SiglipModel.from_pretrained(NAME), from_hub(NAME, 'tokenizer.json')
    expected = compute_zero_shot_map(*reference, 'photos/1.jpg', 'the red circle')
    assert_near(torch.from_numpy(result.affinity).flatten(), expected)


@pytest.mark.parametrize('frozen', [True, False])
@pytest.mark.parametrize('task', ['VLCGrounding', 'VLCRetrieval'])
def test_every_weight_that_may_learn_gets_a_gradient(published, task, frozen):
    model = jitter(build_with_fusion(task, frozen=frozen)).train()
    box = np.array([[3.0, 5, 20, 21]])
    samples = [sample(text, row, gt_bboxes=box) for row, text in enumerate(['red cat', 'dog'])]
    model.parse_losses(model(torch.randn(2, 3, 32, 32), samples, 'loss'))[0].backward()
    learning = {name for name, weight in model.named_parameters() if weight.grad is not None}
    assert learning == {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert any('towers' in name for name in learning) != frozen


def test_a_text_gives_the_same_map_beside_a_longer_one(published):
    torch.save(jitter(build_with_fusion()).state_dict(), 'tuned.pth')
    predictor = Predictor('tuned.pth')
    padded = predictor.ground('photos/1.jpg', ['dog', 'a blue cat on the left mat'])[0]
    np.testing.assert_allclose(
        padded.affinity, predictor.ground('photos/1.jpg', 'dog').affinity, atol=1e-5
    )


@pytest.mark.slow
def test_a_checkpoint_serves_every_command_without_the_published_files(published, command):
    torch.save(jitter(build_with_fusion()).state_dict(), 'tuned.pth')
    torch.save(jitter(build_with_fusion('VLCRetrieval')).state_dict(), 'retrieval.pth')
    shutil.rmtree('siglip')
    [expected], _ = command('ground tuned.pth photos/1.jpg "the red cat" --out cat.png')
    command('convert tuned.pth tuned.safetensors')
    assert command('ground tuned.safetensors photos/1.jpg "the red cat"')[0] == [expected]
    larger = Predictor('tuned.pth', image_size=48).ground('photos/1.jpg', 'cat')
    assert larger.affinity.shape == (6, 6)
    command('draw words tuned.pth photos/1.jpg "the red cat" --out words.png')
    command('draw push tuned.pth photos/1.jpg "the red cat" --out push.png')
    command('draw clusters tuned.pth photos/1.jpg --out clusters.png')
    assert len(command('search retrieval.pth photos "the red cat" --top 3')[0]) == 3
    assert 'does not support' in command('convert tuned.pth vit.pth --to mmpretrain', 2)[1][0]


@pytest.mark.slow
@pytest.mark.filterwarnings('ignore:This CPU may only emulate')
@pytest.mark.parametrize('precision', ['bfloat16', 'int8'])
def test_fewer_bits_move_the_map_a_little(published, precision):
    if precision == 'int8' and torch.__version__ < '2.4':
        pytest.skip('this torch has no int8 on a CPU')
    torch.save(jitter(build_with_fusion()).state_dict(), 'tuned.pth')
    for source in ('siglip', 'tuned.pth'):
        exact, rounded = (
            Predictor(source, precision=bits).ground('photos/1.jpg', 'the cat').affinity
            for bits in ('float32', precision)
        )
        assert 0 < np.abs(exact - rounded).max() < 0.05


@pytest.mark.extended
@pytest.mark.slow
def test_an_export_runs_from_its_metadata(published):
    pytest.importorskip('onnxscript')
    config = {
        'type': 'VLCGrounding',
        **build_with_fusion().arguments,
        'head': dict(learn_scale=True, scale=9),
    }
    model = MODELS.build(config)
    model.load_state_dict(jitter(build_with_fusion()).state_dict(), strict=False)
    torch.save(model.state_dict(), 'tuned.pth')
    apis.export_onnx('tuned.pth', 'tuned.onnx')
    photos, texts = ['photos/4.jpg'] * 2, ['dog', 'the red cat on the mat']
    result = exported.run_exported('tuned.onnx', photos, texts)
    for row, expected in enumerate(Predictor('tuned.pth').ground(photos, texts)):
        np.testing.assert_allclose(result['affinity'][row], expected.affinity, atol=1e-4)
        np.testing.assert_allclose(64 * result['box'][row], expected.box, atol=1e-3)


def test_what_is_unsupported_is_called_so(published, desk, command):
    from transformers import Dinov2Config, Dinov2Model

    dino = Dinov2Model(Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1))
    dino.save_pretrained('dino')
    save_file(dict(dino.state_dict()), 'dino.safetensors')
    for source in ('dino', 'dino.safetensors'):
        [error] = command(f'ground {source} photos/1.jpg cat', 2)[1]
        assert 'unsupported model (dinov2' in error.lower()
    with pytest.raises(InputError, match='Pretraining does not support a SigLIPEncoder'):
        MODELS.build(
            dict(
                build_with_fusion().arguments,
                type='VLCPretraining',
                itm_head=dict(type='VLCITMHead'),
            )
        )
    with pytest.raises(InputError, match='for a VLCEncoder, and the config has a SigLIPEncoder'):
        build_with_fusion().load_state_dict(torch.load('grounding.pth')['state_dict'])
    (desk / 'siglip/tokenizer.json').unlink()
    assert (
        'without their config.json and tokenizer'
        in command('ground siglip photos/1.jpg a', 2)[1][0]
    )
