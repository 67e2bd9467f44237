"""The readers of questions, statements, games and galleries."""

import json
import shutil
from collections import Counter

import pytest

from tests.datasets.corpora import jpeg, write
from tests.support import write_lines
from vlc_mm import InputError
from vlc_mm.cli import main
from vlc_mm.datasets import (
    ImageCaptionDataset,
    KiloGramDataset,
    NLVRDataset,
    RetrievalDataset,
    VQADataset,
    WinogroundDataset,
)
from vlc_mm.text.tangrams import make_tangram_caption


def write_vqa(root, split, photos, labelled=True):
    questions = [
        dict(image_id=photo, question_id=photo * 10 + n, question=f'{split} {photo} {n}?')
        for photo in photos
        for n in range(3)
    ]
    content = dict(data_subtype=split, questions=questions)
    write(root / f'vqa/v2_OpenEnded_mscoco_{split}_questions.json', json.dumps(content))
    for photo in photos:
        write(root / f'coco/{split}/COCO_{split}_{photo:012d}.jpg', jpeg(photo))
    label = dict(answers=[dict(answer='Two')] * 10, multiple_choice_answer='Two')
    notes = [dict(label, question_id=q['question_id'], answer_type='number') for q in questions]
    if labelled:
        write(root / f'vqa/v2_mscoco_{split}_annotations.json', json.dumps(dict(annotations=notes)))
    return f'vqa/v2_OpenEnded_mscoco_{split}_questions.json'


def test_the_papers_vqa_mixture_never_trains_on_a_held_out_photo(tmp_path):
    train, val = write_vqa(tmp_path, 'train2014', [1, 2]), write_vqa(tmp_path, 'val2014', [3, 4, 5])
    table = [dict(image_id=100 + n, coco_id=n or None, url=f'x/VG/{n}.jpg') for n in range(6)]
    qas = [dict(qa_id=n, question='vg?', answer=a) for n, a in enumerate(['Two.', 'A rare one.'])]
    write(tmp_path / 'vg/image_data.json', json.dumps(table))
    write(tmp_path / 'vg/qa.json', json.dumps([dict(id=100 + n, qas=qas) for n in range(6)]))
    shared = dict(data_root=str(tmp_path), data_prefix='coco', hold_out=4)
    held, kept = (
        [*VQADataset(val, test_mode=True, **shared)],
        VQADataset([train, val], genome_file='vg/qa.json', **shared),
    )
    photos = Counter(record['img_path'] for record in kept)
    assert len(held) == 4 and not photos.keys() & {record['img_path'] for record in held}
    assert [*photos.values()] == [3 + 1] * 3
    assert (kept[-1]['gt_answer'], kept.answer_counts) == (['2'], {'Two': 15})
    with pytest.raises(InputError, match=r'hold_out is 1000, and .* has 9 questions'):
        VQADataset(val, **{**shared, 'hold_out': 1000})


def test_a_vqa_split_without_answers_can_be_tested_but_not_trained_on(tmp_path):
    file = write_vqa(tmp_path, 'test2015', [7], labelled=False)
    place = dict(data_root=str(tmp_path), data_prefix='coco')
    assert 'gt_answer' not in VQADataset(file, test_mode=True, **place)[0]
    with pytest.raises(InputError, match=r'no v2_mscoco_test2015_annotations\.json beside it'):
        VQADataset(file, **place)


def test_real_questions(real_data):
    vqa = VQADataset('val_questions.json', data_root=str(real_data / 'vqa-mini'), test_mode=True)
    assert (len(vqa), vqa[0]['question_id'], vqa[0]['answer_type']) == (117, 13129039, 'other')
    assert vqa[0]['gt_answer'][:2] == ['green, red and white', 'green and red']
    data = VQADataset(str(real_data / 'aokvqa-mini/aokvqa_v1p0_val.json'), test_mode=True)
    first = data[0]
    assert (len(data), first['choices'][first['gt_choice']]) == (55, 'crowded')
    assert first['difficult'] and first['img_path'].endswith('val2017/000000004795.jpg')


def test_aokvqa_photos_are_held_out_of_pretraining(real_data, tmp_path):
    shutil.copy(real_data / 'aokvqa-mini/aokvqa_v1p0_val.json', tmp_path)
    rows = [dict(image=f'{photo:012d}.jpg', caption=str(photo)) for photo in (4795, 4796)]
    write(tmp_path / rows[1]['image'], jpeg(0))
    assert [r['text'] for r in ImageCaptionDataset(write_lines(tmp_path / 'a.jsonl', rows))] == [
        '4796'
    ]


def test_answers_of_ones_own(tmp_path):
    write(tmp_path / 'a.jpg', jpeg(0))
    labels = [dict(answer=0.0), dict(answer=False), dict(answers=['A cat', 'dog', 'cat'])]
    labels.append(dict(choices=['x', 'y'], correct_choice_idx=1.0))
    rows = [dict(label, image='a.jpg', question='what?') for label in labels]
    data = VQADataset(write_lines(tmp_path / 'a.jsonl', rows))
    assert data.answer_counts == dict.fromkeys(['0', 'no', 'A cat', 'y'], 1)


GOOD = {
    VQADataset: dict(image='a.png', question='what?', answer='x', question_id=1),
    NLVRDataset: dict(images=['a.png', 'a.png'], sentence='so', label=True),
    WinogroundDataset: dict(image_0='a', image_1='a', caption_0='x', caption_1='y'),
}


@pytest.mark.parametrize(
    ('kind', 'change', 'message'),
    [
        (VQADataset, {}, 'used twice'),
        (VQADataset, dict(question=' '), 'is empty'),
        (VQADataset, dict(question_id=2, answer=None), 'no answer to train on'),
        (VQADataset, dict(answer=['x', '']), 'is empty'),
        (VQADataset, dict(choices=['x', 'y'], correct_choice_idx=2), 'from 0 to 1'),
        (VQADataset, dict(answer=float('nan')), 'is nan, not a string'),
        (VQADataset, dict(choices='xy'), 'list of two or more'),
        (NLVRDataset, dict(label='maybe'), 'Give true or false'),
        (NLVRDataset, dict(label=None), 'no answer to train on'),
        (NLVRDataset, dict(images=['a.png']), r'Give \[LEFT, RIGHT\]'),
        (WinogroundDataset, dict(caption_1=None), 'is empty'),
        (WinogroundDataset, dict(image_1='b'), r'b\.png does not exist'),
    ],
)
def test_a_bad_record_is_named(tmp_path, kind, change, message):
    write(tmp_path / 'a.png', jpeg(0))
    file = write_lines(tmp_path / 'a.jsonl', [GOOD[kind], {**GOOD[kind], **change}])
    with pytest.raises(InputError, match=rf'a\.jsonl, line 2.*{message}'):
        kind(file, data_prefix=str(tmp_path))


@pytest.mark.parametrize('kind', GOOD)
def test_check_data_knows_each_file(tmp_path, capsys, kind):
    write(tmp_path / 'images/a.png', jpeg(0)[:-40])
    file = write_lines(tmp_path / 'a.jsonl', [GOOD[kind]])
    assert main(['check-data', file, '--images', str(tmp_path / 'images'), '--json']) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report['task'], report['images']) == (kind.task, 1)
    assert 'a.png cannot be decoded' in report['problems'][0]


@pytest.mark.parametrize(
    ('split', 'folder'), [('train', 'images/train/23'), ('dev', 'dev'), ('test1', 'images/test1')]
)
def test_nlvr2s_folders(tmp_path, split, folder):
    images = [write(tmp_path / f'{folder}/{split}-9-2-img{side}.png', jpeg(0)) for side in (0, 1)]
    row = dict(identifier=f'{split}-9-2-1', sentence='so', label='False', directory=23)
    record = NLVRDataset(write_lines(tmp_path / f'{split}.json', [row]))[0]
    assert (record['img_path'], record['gt_label']) == ([*map(str, images)], 0)


def test_a_kilogram_game_asks_the_targets_text_of_ten_images(real_data):
    data = KiloGramDataset(data_root=str(real_data / 'kilogram-mini'))
    assert len(data) == 4 * 100 * 10
    game = [data[3000 + place] for place in range(10)]
    assert {r['text'] for r in game} == {'a rolled up snake with a body, a head, and a tail'}
    assert game[1]['img_path'].endswith('images/color/page2-0_0.png')
    assert [(r['place'], r['subset']) for r in game] == [(n, 'part+color') for n in range(10)]
    assert make_tangram_caption('owl#ears#feet#glass') == 'an owl with ears, feet, and a glass'


def test_a_gallery_gathers_scattered_captions(tmp_path):
    rows = [dict(image=f'{name}.jpg', caption=f'{name}{n}') for n, name in enumerate('babca')]
    write(tmp_path / 'b.jpg', jpeg(0))
    data = RetrievalDataset(write_lines(tmp_path / 'a.jsonl', rows), indices=2)
    assert [*map(data.get_texts, range(len(data)))] == [['b0', 'b2'], ['a1', 'a4']]


def test_false_texts_are_never_the_images_own(scenes):
    data = ImageCaptionDataset(
        'annotations/captions_val.json', str(scenes), 'train2014', false_texts=15, test_mode=True
    )
    for index in range(len(data)):
        own = {data[row]['text'] for row in range(index // 3 * 3, index // 3 * 3 + 3)}
        assert len(false := data[index]['false_texts']) == 15 and own.isdisjoint(false)
