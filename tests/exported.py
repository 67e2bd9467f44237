"""Runs an exported file as a deployment would: from its metadata, with no torch and no vlc_mm."""

import json
import os

import numpy as np
from PIL import Image, ImageOps
from tokenizers import BertWordPieceTokenizer, Tokenizer

os.environ['ORT_DISABLE_TELEMETRY'] = '1'


def session_of(model):
    """`model` is a path or a serialised graph."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, ['CPUExecutionProvider'])


def facts_of(session):
    facts = json.loads(session.get_modelmeta().custom_metadata_map['vlc_mm'])
    assert facts['format_version'] == 1
    return facts


def _sides(size):
    return (size, size) if isinstance(size, int) else tuple(size)


def _stepped(photo, step):
    """The steps as the docstring of `vlc_mm.export.onnx_file` describes them."""
    if step['type'] == 'CenterCrop':
        width, height = _sides(step['crop_size'])
        left, top = round((photo.width - width) / 2), round((photo.height - height) / 2)
        return photo.crop((left, top, left + width, top + height))
    if step['type'] == 'StretchImage':
        size = _sides(step['size'])[::-1]
    elif step['type'] == 'ResizeEdge':
        assert (step['backend'], step['interpolation']) == ('pillow', 'bicubic')
        size = [step['scale'] * side // min(photo.size) for side in photo.size]
    else:
        assert step['type'] == 'ResizeToPatches'
        short, patch = step.get('short_side', 384), step.get('patch_size', 32)
        scale = min(short / min(photo.size), int(1333 / 800 * short) / max(photo.size))
        size = [max(1, int(side * scale + 0.5) // patch) * patch for side in photo.size]
    return photo.resize(tuple(size), Image.Resampling.BICUBIC)


def _pixels(path, steps):
    with Image.open(path) as opened:
        photo = ImageOps.exif_transpose(opened).convert('RGB')
    for step in steps:
        photo = _stepped(photo, step)
    return np.array(photo)


def _tokenizer(facts):
    if 'tokenizer_json' in facts:
        return Tokenizer.from_str(json.dumps(facts['tokenizer_json']))
    vocabulary = {token: index for index, token in enumerate(facts['vocabulary'])}
    tokenizer = BertWordPieceTokenizer(vocabulary, lowercase=facts['lowercase'])
    tokenizer.enable_padding(pad_id=vocabulary['[PAD]'])
    return tokenizer


def run_exported(file, photo_paths, texts):
    """Each of the graph's outputs, with a row for each pair of a photo and a text.

    Boxes are in fractions of the photo, and answers are indices into `facts_of(...)['answers']`.
    Where the steps give photos different sizes, `affinity` is a list of maps.
    """
    session = session_of(str(file))
    facts, names = facts_of(session), [output.name for output in session.get_outputs()]
    tokens = _tokenizer(facts).encode_batch(list(texts))
    assert len(tokens[0]) <= facts['max_text_length']
    images = [_pixels(path, facts['steps']) for path in photo_paths]
    assert len(images) == len(tokens)

    found = {name: [None] * len(images) for name in names}
    for shape in {image.shape for image in images}:
        rows = [row for row, image in enumerate(images) if image.shape == shape]
        inputs = dict(
            images=np.stack([images[row] for row in rows]),
            input_ids=np.array([tokens[row].ids for row in rows], np.int64),
            attention_mask=np.array([tokens[row].attention_mask for row in rows], np.int64),
        )
        for name, values in zip(names, session.run(names, inputs), strict=True):
            for row, value in zip(rows, values, strict=True):
                found[name][row] = value
    return {
        name: np.stack(values) if len({value.shape for value in values}) == 1 else values
        for name, values in found.items()
    }
