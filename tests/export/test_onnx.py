import shutil
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmpretrain.structures import DataSample
from PIL import Image
from torch.torch_version import TorchVersion

from tests.exported import facts_of, run_exported, session_of
from tests.manual import block, blocks
from tests.support import ARCH, ROOT, python, small_model
from vlc_mm import Predictor
from vlc_mm.cli import main
from vlc_mm.datasets.images import read_bgr
from vlc_mm.export import export_onnx, onnx_file
from vlc_mm.inference.model import load_inference_model
from vlc_mm.ops import decode_boxes
from vlc_mm.ops.decoding import ACTIVATIONS

if torch.__version__ < onnx_file._MIN_TORCH:
    pytest.skip('this torch is too old to export', allow_module_level=True)
onnx, *_ = map(pytest.importorskip, ('onnx', 'onnxscript', 'onnxruntime'))

from vlc_mm.export import onnx_box_decoder, onnx_graph  # noqa: E402

pytestmark = pytest.mark.slow

TEXTS = ['The red CAT', 'a dog playing on the left mat', 'dogs', 'a blue zebra']
STRETCH = dict(type='StretchImage', size=(40, 56))
VILT = dict(type='ResizeToPatches', short_side=24, patch_size=8)
CROP = [
    dict(type='ResizeEdge', scale=29, backend='pillow', interpolation='bicubic'),
    dict(type='CenterCrop', crop_size=24),
]


def saved(path, task, steps, embedding='paper', depth=1, **options):
    """Tracing takes seconds a block, so most of these models have one."""
    torch.manual_seed(0)
    backbone = dict(embedding=embedding, arch={**ARCH, 'depth': depth})
    config = f'test_dataloader = dict(dataset=dict(pipeline={steps!r}))'
    state = small_model(task, backbone, **options).state_dict()
    torch.save({'state_dict': state, 'meta': {'cfg': config}}, path)
    return path


def predicted(checkpoint, photos, texts):
    loaded, samples = load_inference_model(checkpoint), []
    for photo, text in zip(photos, texts, strict=True):
        bgr = read_bgr(str(photo))
        sample = DataSample(metainfo=dict(ori_shape=bgr.shape[:2]), text=text, question=text)
        with torch.no_grad():
            samples += loaded.model.test_step(
                dict(inputs=[loaded.resize(bgr)], data_samples=[sample])
            )
    return samples


def assert_scores(found, samples):
    scores = [sample.pred_score.item() for sample in samples]
    assert np.ptp(scores) > 1e-3
    np.testing.assert_allclose(found['score'], scores, atol=2e-5)


@pytest.fixture(scope='module')
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp('photos'), np.random.default_rng(0)
    for index, size in enumerate([(130, 70), (61, 97), (130, 70), (400, 20)]):
        blots = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
        blots.resize(size).save(folder / f'{index}.jpg')
    return sorted(folder.iterdir())


@pytest.fixture(scope='module')
def grounding(tmp_path_factory):
    """A checkpoint, its file, and the command's output. Its input is not its position table's."""
    folder = tmp_path_factory.mktemp('grounding')
    head = dict(method='push', order='RBLT', step=3, tightness=2.5, valley=0.99)
    head.update(scale=3.0, learn_scale=True)
    checkpoint = saved(
        folder / 'grounding.pth', 'VLCGrounding', [STRETCH], depth=2, head=head, min_score=0.3
    )
    file = folder / 'grounding.onnx'
    return checkpoint, file, python('-m', 'vlc_mm', 'export', checkpoint, file)


@pytest.mark.parametrize('method', ['exact', 'push'])
@pytest.mark.parametrize('activation', ACTIVATIONS)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 10**6),
    step=st.sampled_from([4, 2, 2.5, 7, 16, 300]),
    order=st.permutations('TLBR').map(''.join),
    tightness=st.sampled_from([1.0, 0.7, 2, 5.3]),
)
def test_the_decoder_equals_decode_boxes(method, activation, seed, step, order, tightness):
    options = dict(activation=activation, method=method, step=step, order=order)
    session = session_of(
        onnx_box_decoder.build_box_decoder(**options, tightness=tightness).SerializeToString()
    )
    torch.manual_seed(seed)
    for rows, columns in [(1, 1), *torch.randint(1, 8, (3, 2)).tolist()]:
        # At -1 throughout, a 'rescaled' map would hold nothing but rounding errors.
        maps = 1.99 * torch.rand(12, rows, columns) ** torch.arange(1, 13).view(-1, 1, 1) - 0.99
        maps[-1], maps[-2] = 0.25, -0.5
        height, width = 8 * rows, 8 * columns
        images = np.zeros((len(maps), height, width, 3), np.uint8)
        [boxes] = session.run(['box'], dict(affinity=maps.numpy(), images=images))
        due = decode_boxes(maps, (height, width), **options, tightness=tightness)
        np.testing.assert_allclose(boxes * ([width, height] * 2), due, atol=1e-4)


@pytest.mark.parametrize('method', ['exact', 'push'])
def test_the_decoder_chooses_among_ties_as_decode_boxes_does(method):
    """Maps of zeros and ones, with no interpolation, are the same to the bit on both sides."""
    maps = (torch.rand(500, 5, 6) < 0.15).float()
    session = session_of(
        onnx_box_decoder.build_box_decoder('relu', method, 1, 'BRTL', 4).SerializeToString()
    )
    images = np.zeros((len(maps), 5, 6, 3), np.uint8)
    [boxes] = session.run(['box'], dict(affinity=maps.numpy(), images=images))
    due = decode_boxes(maps, (5, 6), method, step=1, order='BRTL', tightness=4, activation='relu')
    np.testing.assert_allclose(boxes * [6, 5, 6, 5], due, atol=1e-4)


def test_the_command_prints_three_lines_and_writes_one_valid_file(grounding):
    checkpoint, file, done = grounding
    wrote, takes, differences = done.stdout.splitlines()
    assert done.stderr == ''
    assert wrote.startswith(f'Wrote {file} (grounding, ')
    assert takes == 'It takes images of height 40 and width 56'
    assert differences.startswith('Greatest difference from PyTorch: score ')
    assert {*file.parent.iterdir()} == {checkpoint, file}
    onnx.checker.check_model(file, full_check=True)
    assert bytes(ROOT / 'vlc_mm') not in file.read_bytes()
    session = session_of(str(file))
    assert {value.name: value.shape for value in session.get_inputs() + session.get_outputs()} == {
        'images': ['batch', 40, 56, 3],
        'input_ids': ['batch', 'tokens'],
        'attention_mask': ['batch', 'tokens'],
        'affinity': ['batch', 5, 7],
        'score': ['batch'],
        'box': ['batch', 4],
    }


def test_grounding_equals_predict(grounding, photos):
    found, samples = (
        run_exported(grounding[1], photos, TEXTS),
        predicted(grounding[0], photos, TEXTS),
    )
    assert_scores(found, samples)
    for row, sample in enumerate(samples):
        box = found['box'][row] * (sample.ori_shape[::-1] * 2)
        np.testing.assert_allclose(box, sample.pred_bboxes[0], atol=1e-3)
        np.testing.assert_allclose(found['affinity'][row], sample.pred_affinity, atol=2e-5)


def test_the_manuals_block_equals_predict_without_torch(grounding, photos, tmp_path):
    shutil.copy(grounding[1], tmp_path)
    shutil.copy(photos[0], tmp_path / 'photo.jpg')
    barred = "import sys; sys.modules.update(dict.fromkeys(['torch', 'vlc_mm', 'onnx']))\n"
    code = block('docs/export.md', 'python', 'InferenceSession')
    printed = python('-c', barred + code, cwd=tmp_path).stdout
    *box, score = map(float, printed.replace('[', ' ').replace(']', ' ').split())
    [sample] = predicted(grounding[0], photos[:1], ['the red circle'])
    assert box != [0, 0, 130, 70]
    np.testing.assert_allclose(box, sample.pred_bboxes[0], atol=1e-3)
    assert score == pytest.approx(sample.pred_score.item(), abs=2e-5)


def test_the_manuals_decoding_gives_the_predictors_objects(
    grounding, photos, tmp_path, monkeypatch
):
    shutil.copy(grounding[1], tmp_path)
    shutil.copy(photos[0], tmp_path / 'photo.jpg')
    monkeypatch.chdir(tmp_path)
    exec('\n'.join(blocks('docs/export.md', 'python')), names := {})
    expected = Predictor(grounding[0]).ground('photo.jpg', 'the red circle')
    assert (names['min_score'], names['settings']['knows_absence']) == (0.3, False)
    assert len(expected.boxes) > 1
    boxes = names['objects'].boxes.numpy() * np.tile([130 / 56, 70 / 40], 2)
    np.testing.assert_allclose(boxes, expected.boxes, atol=1e-3)
    np.testing.assert_allclose(names['objects'].scores, expected.scores, atol=1e-4)


RETRIEVAL = dict(
    embedding='release',
    itm_head=dict(pooler=True),
    contrastive_head=dict(width=8),
    add_similarity=True,
    data_preprocessor=dict(mean=[90, 110, 130], std=[50, 60, 70], to_rgb=False),
)


@pytest.mark.parametrize(
    ('task', 'steps', 'options'),
    [('VLCPretraining', CROP, {}), ('VLCRetrieval', [STRETCH], RETRIEVAL)],
    ids=['pretraining', 'retrieval'],
)
def test_matching_equals_predict(task, steps, options, photos, tmp_path):
    checkpoint, file = saved(tmp_path / 'a.pth', task, steps, **options), tmp_path / 'a.onnx'
    file.write_text('old')
    assert export_onnx(checkpoint, file, force=True).task == 'matching'
    assert_scores(run_exported(file, photos, TEXTS), predicted(checkpoint, photos, TEXTS))


@pytest.mark.extended
def test_vilts_vqa_takes_any_proportions(photos, tmp_path, capsys):
    options = dict(embedding='vilt', pooler=True, vqa_head=dict(num_answers=5))
    checkpoint, file = saved(tmp_path / 'a.pth', 'VLCVQA', [VILT], **options), tmp_path / 'a.onnx'
    answers = 'model.answers=[yes,no,red,blue,café]'
    assert main(['export', str(checkpoint), str(file), '--cfg-options', answers]) == 0
    assert 'any height and width' in capsys.readouterr().out
    session = session_of(str(file))
    assert session.get_inputs()[0].shape == ['batch', 'height', 'width', 3]

    listed = facts_of(session)['answers']
    assert listed == ['yes', 'no', 'red', 'blue', 'café']
    samples = predicted(
        saved(checkpoint, 'VLCVQA', [VILT], **options, answers=listed), photos, TEXTS
    )
    found = run_exported(file, photos, TEXTS)
    assert_scores(found, samples)
    assert [listed[row] for row in found['answer']] == [sample.pred_answer for sample in samples]


def attend_to_padding(proto):
    for node in proto.graph.node:
        node.input[:] = ['ones' if name == 'attention_mask' else name for name in node.input]
    proto.graph.node.insert(0, onnx.helper.make_node('Add', ['attention_mask', 'one'], ['ones']))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1, np.int64), 'one'))


def fix_the_batch(proto):
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


def loosen_the_boxes(proto):
    def tensors(nodes):
        for attribute in (attribute for node in nodes for attribute in node.attribute):
            yield attribute.t
            yield from tensors(attribute.g.node)

    for tensor in tensors(proto.graph.node):
        if tensor.raw_data == np.float64(2.5).tobytes():
            tensor.raw_data = np.float64(2).tobytes()


def spoil_a_weight(proto):
    weight = next(each for each in proto.graph.initializer if each.name.endswith('norm.bias'))
    weight.raw_data = np.float32('nan').tobytes() + weight.raw_data[4:]


@pytest.mark.parametrize(
    ('spoil', 'message'),
    [
        (attend_to_padding, 'for 3 text(s) of 40 tokens, `score` is'),
        (fix_the_batch, 'for 3 text(s) of 40 tokens, ONNX Runtime stops'),
        (loosen_the_boxes, '`box` is'),
        (spoil_a_weight, '`score` is'),
    ],
)
def test_a_wrong_graph_is_not_written(spoil, message, grounding, tmp_path, monkeypatch, capsys):
    proto = onnx.load(grounding[1])
    proto.ClearField('metadata_props')
    spoil(proto)
    monkeypatch.setattr(onnx_graph, 'build_graph', lambda *_: proto)
    (old := tmp_path / 'old.onnx').write_text('old')
    for target in (tmp_path / 'new.onnx', old):
        assert message in refusal(capsys, grounding[0], target, '--force')
    assert [*tmp_path.iterdir()] == [old]
    assert old.read_text() == 'old'


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main(['export', *map(str, arguments)]) == 2
    printed = capsys.readouterr()
    assert printed.out == ''
    [line] = printed.err.splitlines()
    return line


@pytest.mark.parametrize(
    ('task', 'options', 'message'),
    [
        ('VLCNLVR', {}, 'VLCNLVR weights, which cannot be exported'),
        ('VLCPretraining', dict(itm_head=None), 'which cannot be exported'),
        ('VLCVQA', dict(vqa_head=dict(num_answers=5)), 'model.answers=FILE'),
        ('VLCGrounding', dict(zoom=2), 'model.zoom=None'),
    ],
)
def test_unfit_checkpoints_are_refused(task, options, message, tmp_path, capsys):
    checkpoint = saved(tmp_path / 'a.pth', task, [STRETCH], **options)
    assert message in refusal(capsys, checkpoint, tmp_path / 'a.onnx')
    assert [*tmp_path.iterdir()] == [checkpoint]


def test_unfit_targets_and_sizes_are_refused(grounding, tmp_path, capsys):
    checkpoint, file, _ = grounding
    (tmp_path / 'folder.onnx').mkdir()
    assert '--force' in refusal(capsys, checkpoint, file)
    assert 'ends with .onnx' in refusal(capsys, checkpoint, checkpoint, '--force')
    assert 'ends with .onnx' in refusal(capsys, checkpoint, tmp_path / 'folder.onnx', '--force')
    assert 'cannot be written' in refusal(capsys, checkpoint, file / 'a.onnx')
    flags = ('--cfg-options', 'image_size=30')
    assert 'multiple of 8' in refusal(capsys, checkpoint, tmp_path / 'a.onnx', *flags)


def test_missing_and_old_tools_are_named(grounding, tmp_path, monkeypatch, capsys):
    arguments = (grounding[0], tmp_path / 'a.onnx')
    monkeypatch.setitem(sys.modules, 'onnxscript', None)
    assert "onnxscript, which is not installed. Run pip install '.[onnx]'" in refusal(
        capsys, *arguments
    )
    monkeypatch.setattr(torch, '__version__', TorchVersion('2.1.0+cpu'))
    assert f'needs torch {onnx_file._MIN_TORCH} or later' in refusal(capsys, *arguments)
