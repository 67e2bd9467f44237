"""ViLT, ViT and BERT in transformers' layout, against transformers itself."""

import numpy as np
import pytest
import torch
import transformers
from mmengine.dataset import Compose, pseudo_collate
from PIL import Image

import vlc_mm
from tests.support import VOCABULARY, assert_near, from_hub, jitter, small_model, small_vilt
from vlc_mm import InputError
from vlc_mm.apis import convert

pytestmark = pytest.mark.usefixtures('no_gradients')
TEXTS = ['a red cat', 'the blue dog playing on the mat', 'dogs']
SIZES = {'square': [(50, 50)] * 3, 'padded': [(40, 90), (70, 45), (33, 41)]}


def photos(sizes, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(0, 256, (*size, 3), dtype=np.uint8) for size in sizes]


def pillow_processor(model):
    """Before transformers 5, the plain name is the one that uses Pillow."""
    name = f'{model}ImageProcessor'
    return getattr(transformers, f'{name}Pil', None) or getattr(transformers, name)


def their_inputs(images):
    processor = pillow_processor('Vilt')(size={'shortest_edge': 32}, size_divisor=8)
    return processor([*map(Image.fromarray, images)], return_tensors='pt')


def our_batch(model, images, paired=False):
    """From pixels and words, through our own resize, padding and normalisation."""
    steps = [dict(type='ResizeToPatches', short_side=32, patch_size=8)]
    if paired:
        steps = [
            dict(type='ApplyToList', scatter_key='img', collate_keys=['img'], transforms=steps)
        ]
    pipeline = Compose([*steps, dict(type='PackInputs', algorithm_keys=['text', 'question'])])
    bgr = [[i[..., ::-1] for i in each] if paired else each[..., ::-1] for each in images]
    rows = [dict(img=i, text=t, question=t) for i, t in zip(bgr, TEXTS, strict=True)]
    batch = model.data_preprocessor(pseudo_collate([*map(pipeline, rows)]))
    return batch['images'], batch['data_samples']


def their_text(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, return_tensors='pt'
    )


@pytest.mark.parametrize('sizes', SIZES.values(), ids=SIZES)
@pytest.mark.parametrize('converted', [False, True])
def test_vilt_vqa(tmp_path, sizes, converted):
    theirs, source = small_vilt('QuestionAnswering', tmp_path), tmp_path
    if converted:
        convert(tmp_path, source := tmp_path / 'out/vqa.safetensors')
    model, images = vlc_mm.load_model(source), photos(sizes)
    logits = theirs(**their_text(tmp_path), **their_inputs(images)).logits
    assert_near(model.logits(*our_batch(model, images)), logits)
    predicted = [sample.pred_answer for sample in model(*our_batch(model, images), mode='predict')]
    assert predicted == [theirs.config.id2label[row] for row in logits.argmax(1).tolist()]


@pytest.mark.parametrize('sizes', SIZES.values(), ids=SIZES)
def test_vilt_retrieval(tmp_path, sizes):
    theirs = small_vilt('ImageAndTextRetrieval', tmp_path)
    model, images = vlc_mm.load_model(tmp_path), photos(sizes)
    scores = torch.stack([s.pred_score for s in model(*our_batch(model, images), mode='predict')])
    assert_near(scores, theirs(**their_text(tmp_path), **their_inputs(images)).logits)


@pytest.mark.parametrize('sizes', SIZES.values(), ids=SIZES)
def test_vilt_nlvr2(tmp_path, sizes):
    theirs = small_vilt('ImagesAndTextClassification', tmp_path)
    pairs = [*zip(photos(sizes), photos(sizes[::-1], seed=1), strict=True)]
    pixels = their_inputs([image for pair in pairs for image in pair])
    pixels = {key: value.unflatten(0, (3, 2)) for key, value in pixels.items()}
    model = vlc_mm.load_model(tmp_path)
    ours = model.logits(*our_batch(model, pairs, paired=True))
    assert_near(ours, theirs(**their_text(tmp_path), **pixels).logits)


def test_vilt_masked_words(tmp_path):
    theirs, images = small_vilt('MaskedLM', tmp_path), photos(SIZES['square'])
    text, pixels = their_text(tmp_path), their_inputs(images)
    model = vlc_mm.load_model(tmp_path)
    states = model.encode(pixels['pixel_values'], text['input_ids'], text['attention_mask']).text
    assert_near(model.mlm_head(states), theirs(**text, **pixels).logits)


@pytest.mark.slow
def test_real_vit_features(real_data):
    name = 'google/vit-base-patch16-224'
    from_hub(name, 'model.safetensors')
    with Image.open(min((real_data / 'coco-tiny/val2017').iterdir())) as photo:
        image = photo.convert('RGB').resize((224, 224))
    pixels = pillow_processor('ViT').from_pretrained(name)(image, return_tensors='pt')
    model = vlc_mm.load_model(name)
    bgr = torch.from_numpy(np.array(image)).permute(2, 0, 1).flip(0)
    encoding = model.encode(model.data_preprocessor({'inputs': bgr[None]})['images'])
    theirs = transformers.ViTModel.from_pretrained(name)(**pixels).last_hidden_state
    assert_near(torch.cat([encoding.class_token, encoding.patches], 1), theirs)


def small_bert(folder, kind, **options):
    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48)
    model = jitter(kind(transformers.BertConfig(vocab_size=20, **sizes, **options))).eval()
    model.save_pretrained(folder)
    return model


def generator_from(folder, **arch):
    arch = dict(dict(width=32, depth=2, heads=4, mlp_width=48), **arch)
    model = small_model('VLCAnswerGeneration', decoder=dict(arch=arch, pretrained=str(folder)))
    model.init_weights()
    return model.eval()


def test_the_decoder_is_bert_with_cross_attention(tmp_path):
    options = dict(is_decoder=True, add_cross_attention=True)
    theirs = small_bert(tmp_path, transformers.BertLMHeadModel, **options)
    decoder = generator_from(tmp_path).decoder
    states, mask = torch.randn(2, 7, 32), torch.arange(7) < torch.tensor([[7], [4]])
    ids = torch.randint(len(VOCABULARY), (2, 3, 5))
    ours = decoder.next_logits(decoder(ids, decoder.remember(states, mask)))
    for answer in range(3):
        read = dict(encoder_hidden_states=states, encoder_attention_mask=mask.long())
        assert_near(ours[:, answer], theirs(ids[:, answer], **read).logits)


def test_a_plain_bert_fills_all_but_the_cross_attention(tmp_path):
    theirs = small_bert(tmp_path, transformers.BertForMaskedLM)
    ours = generator_from(tmp_path).decoder.layers[1].fc2.weight
    assert torch.equal(ours, theirs.bert.encoder.layer[1].output.dense.weight)
    for arch in (dict(depth=1), dict(depth=3), dict(mlp_width=64)):
        with pytest.raises(InputError, match=r'does not fit the decoder.*decoder\.arch'):
            generator_from(tmp_path, **arch)
