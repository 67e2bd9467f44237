import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from yapf.yapflib import yapf_api

from vlc_mm.datasets.annotations.base import AnnotationSource
from vlc_mm.datasets.annotations.reading import load_records
from vlc_mm.text import WordPieceTokenizer
from vlc_mm.text.tokenizer import SPECIAL_TOKENS

ROOT = Path(__file__).parents[1]
PRETRAIN = str(ROOT / 'configs/vlc/vlc_tiny_pretrain_scenes.py')
GROUNDING = str(ROOT / 'configs/vlc/vlc_tiny_grounding_scenes.py')
WORDS = 'a the red blue cat dog on left right mat play ##ing ##s'
VOCABULARY = [*SPECIAL_TOKENS, *WORDS.split()]
ARCH = dict(width=32, depth=2, heads=4, mlp_width=48)
HEADS = dict(
    mlm_head=dict(type='VLCMLMHead', mask_ratio=0.4),
    mim_head=dict(type='VLCMIMHead', width=16, depth=2, heads=2),
    itm_head=dict(type='VLCITMHead'),
)


def jitter(model, size=0.1):
    """Move every weight off its initial value, where a zero or a one could hide a mistake."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(size * torch.randn_like(parameter))
    return model


def small_model(task='VLCPretraining', backbone=None, **options):
    encoder = dict(type='VLCEncoder', arch=ARCH, img_size=(24, 32), patch_size=8, vocab_size=20)
    heads = HEADS if task == 'VLCPretraining' else {}
    config = dict(type=task, backbone={**encoder, **(backbone or {})}, **{**heads, **options})
    model = jitter(MODELS.build(config))
    model._shared.tokenizer = WordPieceTokenizer(VOCABULARY)
    return model


def sample(text, index=0, size=(24, 32), **fields):
    meta = dict(sample_idx=index, ori_shape=size, img_path=f'{index}.jpg')
    return DataSample(metainfo=meta, text=text, **fields)


def write_lines(path, rows):
    path.write_text(''.join(json.dumps(row) + '\n' for row in rows))
    return str(path)


def pairs(path, **options):
    """The (image, text) pairs that a reader finds, where it reports no problem."""
    source = AnnotationSource(Path(path), str(Path(path).parent), **options)
    found = [(caption.image, caption.text) for caption in load_records(source, 'captions')]
    assert source.problems == []
    return found


def read_expressions(path):
    return load_records(AnnotationSource(Path(path)), 'grounding')


def scene_options(scenes, **options):
    return {'data_root': str(scenes), **options}


def as_flags(options):
    return ['--cfg-options', *(f'{key}={value}' for key, value in options.items())]


def python(*arguments, check=True, cwd=None, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **variables},
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def from_hub(name, filename):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(name, filename)
    except Exception as error:
        pytest.skip(f'{name} cannot be downloaded: {type(error).__name__}')


def assert_near(ours, theirs):
    print(f'greatest difference {(ours - theirs).abs().max():.1e}')
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def small_vilt(kind, folder):
    """A random `ViltFor{kind}`, saved with its tokenizer as on the hub."""
    import transformers

    labels = {
        'QuestionAnswering': dict(id2label=dict(enumerate(['yes', 'no', '2', 'red', 'blue']))),
        'ImagesAndTextClassification': dict(num_images=2, modality_type_vocab_size=3),
    }
    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48)
    config = transformers.ViltConfig(
        vocab_size=20, image_size=32, patch_size=8, **sizes, **labels.get(kind, {})
    )
    model = jitter(getattr(transformers, f'ViltFor{kind}')(config)).eval()
    model.save_pretrained(folder)
    (folder / 'vocab.txt').write_text('\n'.join(VOCABULARY))
    transformers.BertTokenizer(str(folder / 'vocab.txt')).save_pretrained(folder)
    return model


def small_siglip(folder):
    """A random `SiglipModel` for 32-pixel images, saved with a tokenizer as on the hub."""
    import tokenizers
    import transformers

    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=3, num_attention_heads=2)
    words = [*WORDS.replace('#', '').split(), 'circle', 'square', 'triangle', 'shape', 'of']
    pieces = ['<pad>', '</s>', '<unk>', '▁', *(f'▁{word}' for word in words)]
    text = dict(vocab_size=len(pieces), max_position_embeddings=12, bos_token_id=1, eos_token_id=1)
    config = transformers.SiglipConfig(
        text_config=dict(sizes, **text), vision_config=dict(sizes, image_size=32, patch_size=8)
    )
    model = jitter(transformers.SiglipModel(config)).eval()
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 2))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.save(str(folder / 'tokenizer.json'))
    return model


def skip_overheads():
    """Save the seconds that MMEngine spends in every run. Fresh processes still spend them."""
    gc.freeze()  # Each data set collects garbage, which would walk through all imported objects.
    yapf_api.FormatTree = lambda tree, **options: str(tree)  # A dump is valid without its layout.
