import json

import pytest
from mmpretrain.registry import DATASETS

from tests.datasets.corpora import jpeg, write, write_corpora
from tests.runs import NO_VALIDATION, assert_identical, logged, weights, write_config
from tests.support import ROOT, pairs, write_lines
from vlc_mm import InputError
from vlc_mm.apis import load_config, train
from vlc_mm.cli import main
from vlc_mm.datasets import ImageCaptionDataset

BASE = {'coco 1', 'coco 6', 'vg 11', 'vg 19', 'cc kept', 'sbu 700'}
MORE = {
    *('vqa 1? net', 'gqa 11? no', 'gqa 19? no', 'vgqa 11? Yes.', 'vgqa 19? Yes.'),
    *('flickr30k 800', 'oi aa'),
}


@pytest.fixture(scope='module')
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp('data')
    write_corpora(folder)
    return folder


def shipped(name, root):
    options = {'data_root': str(root), 'image_size': 48}
    return load_config(ROOT / f'configs/vlc/vlc_base_pretrain_{name}.py', options)


def texts(data):
    return [data[index]['data_samples'].text for index in range(len(data))]


@pytest.mark.parametrize(('name', 'expected'), [('4m', BASE), ('5m6', BASE | MORE)])
def test_the_papers_corpora_load_without_any_held_out_photo(root, name, expected):
    config = shipped(name, root)
    data = DATASETS.build(config.train_dataloader.dataset)
    assert sorted(texts(data)) == sorted(expected)
    assert data.datasets[0].notes == [
        'using the split(s) train, restval. In the whole file, train has 3 annotation(s) on 3 '
        'photo(s); restval has 1 annotation(s) on 1 photo(s); val has 1 annotation(s) on 1 '
        'photo(s); test has 1 annotation(s) on 1 photo(s).',
        'left out 2 pairs on 2 held-out photos '
        '(COCO retrieval: 0, RefCOCO: 1, Flickr30K: 1, NLVR2: 0, A-OKVQA: 0); 2 pairs remain.',
    ]
    assert texts(DATASETS.build(config.val_dataloader.dataset)) == ['coco 3']
    assert texts(DATASETS.build(config.test_dataloader.dataset)) == ['coco 4']


@pytest.mark.slow
def test_a_mixture_resumes_exactly(root, scenes, tmp_path):
    dataset = {**shipped('5m6', root).train_dataloader.dataset}
    for name, resume in (('whole', None), ('resumed', str(tmp_path / 'whole/iter_2.pth'))):
        config = load_config(write_config(tmp_path / name, scenes, **NO_VALIDATION))
        config.train_dataloader.num_workers = int(resume is None)
        config.train_dataloader.dataset = dataset
        train(config, resume)
    assert logged(tmp_path / 'resumed')[0]['step'] == 3
    assert_identical(weights(tmp_path / 'resumed'), weights(tmp_path / 'whole'))


def test_check_data_covers_every_data_set_of_a_config(root, capsys):
    config = str(ROOT / 'configs/vlc/vlc_base_pretrain_5m6.py')
    assert main(['check-data', config, '--json', '--cfg-options', f'data_root={root}']) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report['samples'], len(report['datasets'])) == (len(BASE | MORE) + 2, 11)
    assert main(['check-data', config, '--cfg-options', f'data_root={root}/vg']) == 1
    assert 'dataset_coco.json does not exist' in capsys.readouterr().out


def test_exclusion_can_be_switched_off_or_extended(root, tmp_path):
    coco = dict(ann_file='coco/dataset_coco.json', data_root=str(root), data_prefix='coco')
    assert len(ImageCaptionDataset(**coco, exclude_held_out=False)) == 4
    rows = [dict(image='mine.jpg', caption='x', url='https://live.staticflickr.com/1/906_ab.jpg')]
    data = ImageCaptionDataset(**coco, held_out_files=write_lines(tmp_path / 'a.jsonl', rows))
    assert [record['text'] for record in data.load_data_list()] == ['coco 1']
    nameless = write_lines(tmp_path / 'b.jsonl', [dict(image='mine.jpg', caption='x')])
    with pytest.raises(InputError, match=r'b\.jsonl names no photo'):
        ImageCaptionDataset(**coco, held_out_files=nameless)
    with pytest.raises(InputError, match=r"no split 'dev'.*'restval', 'test', 'train', 'val'"):
        ImageCaptionDataset(**coco, split='dev')


def test_real_overlaps_equal_a_plain_comparison_of_ids(real_data, tmp_path):
    """Karpathy's test split, as real captions, against the real RefCOCO photos."""
    from vlc_mm.compat.pickles import load_pickle

    karpathy = json.loads((real_data / 'annotations/coco_karpathy_test.json').read_text())
    held = real_data / 'annotations/transvg_unc_testA.pth'
    names = sorted({row[0] for row in load_pickle(held)})
    images = [entry['image'] for entry in karpathy] + [f'{name[-16:]}' for name in names[::3]]
    write(tmp_path / images[0], jpeg(0))
    file = write_lines(tmp_path / 'a.jsonl', [dict(image=name, caption='x') for name in images])
    data = ImageCaptionDataset(file, held_out_files=str(held))
    ids = {name[-16:] for name in names}
    expected = [str(tmp_path / name) for name in images if name[-16:] not in ids]
    assert [record['img_path'] for record in data.load_data_list()] == expected
    assert len(images) - len(expected) == 250


def test_absent_downstream_files_are_named(real_data):
    root = str(real_data / 'coco-tiny')
    data = ImageCaptionDataset('annotations/captions_train2017.json', root, 'train2017')
    assert 'so not left out: COCO retrieval; RefCOCO; Flickr30K; NLVR2' in data.notes[0]


def test_real_vqa_questions_become_captions(real_data):
    data = ImageCaptionDataset('train_questions.json', str(real_data / 'vqa-mini'))
    assert len(data) == 349
    assert data[0]['text'] == 'What kind of creature is on the right? cat'


def test_visual_genome_in_one_folder_or_without_its_table(root, tmp_path):
    regions = [dict(image_id=12, regions=[dict(phrase='a'), dict(phrase='b')])]
    file = write(tmp_path / 'regions.json', regions)
    with pytest.raises(InputError, match=r'needs .*image_data\.json'):
        pairs(file)
    assert pairs(file, image_info=root / 'vg/image_data.json') == [('12.jpg', 'a'), ('12.jpg', 'b')]
    write(tmp_path / '12.jpg', jpeg(0))
    info = str(root / 'vg/image_data.json')
    assert len(ImageCaptionDataset(str(file), image_info=info, texts_per_image=1)) == 1


def test_vilts_visual_genome_is_matched_through_the_table_beside_it(root):
    import pyarrow as pa
    from pyarrow import feather

    table = pa.table(dict(image=[jpeg(0)] * 2, caption=[['11'], ['13']], image_id=['11', '13']))
    (root / 'arrow').mkdir()
    feather.write_feather(table, root / 'arrow/vg.arrow', compression='uncompressed')
    data = ImageCaptionDataset('arrow/vg.arrow', str(root))
    assert [record['text'] for record in data.load_data_list()] == ['11']
