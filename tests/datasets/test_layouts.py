import errno
import os
import pickle
from unittest.mock import Mock

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from tests.datasets.corpora import jpeg, write, write_tar
from tests.support import pairs, write_lines
from vlc_mm import InputError
from vlc_mm.datasets import ImageCaptionDataset, index

SHADES = (10, 70, 130, 190, 250)
LOAD = [dict(type='LoadPhoto')]


def arrow(path, stream=False, kind=None, **options):
    table = pa.table(
        dict(
            image=pa.array([jpeg(shade) for shade in SHADES], kind),
            caption=[[f'shade {shade}'] for shade in SHADES],
            image_id=[f'{shade}.jpg' for shade in SHADES],
            split=['train'] * 5,
        )
    )
    opener = pa.ipc.new_stream if stream else pa.ipc.new_file
    with opener(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=2)
    return path


def img2dataset_parquet(folder):
    images = [None, *map(jpeg, SHADES)]
    columns = dict(caption=[f'shade {s}' for s in (0, *SHADES)], key=[*'abcdef'], jpg=images)
    parquet.write_table(pa.table(columns), folder / '00000.parquet', row_group_size=2)
    return folder


def hugging_face_parquet(folder):
    images = [dict(bytes=jpeg(shade), path=None) for shade in SHADES]
    table = pa.table(dict(image=images, text=[f'shade {shade}' for shade in SHADES]))
    parquet.write_table(table, folder / 'train.parquet')
    return folder / 'train.parquet'


def sidecar(folder):
    parquet.write_table(pa.table(dict(caption=['x'], key=['0'])), folder / '00000.parquet')


def tars(folder):
    for number, shades in enumerate((SHADES[:2], SHADES[2:])):
        samples = {f'{n}': (jpeg(s), f'shade {s}', 'http://a.test') for n, s in enumerate(shades)}
        write_tar(folder / f'0000{number}.tar', samples)
    sidecar(folder)
    return folder


def loose_files(folder):
    for shade in SHADES:
        write(folder / f'00000/{shade:03d}.JPG', jpeg(shade))
        write(folder / f'00000/{shade:03d}.txt', f'\ufeffshade {shade}\r\n\r\n')
    write(folder / '00000/._010.JPG', b'from a Mac')
    sidecar(folder)
    return folder


LAYOUTS = {
    'ViLT Arrow': lambda folder: arrow(folder / 'a.arrow'),
    'large Arrow stream': lambda folder: arrow(folder / 'a.arrow', True, pa.large_binary()),
    'compressed Arrow': lambda folder: arrow(folder / 'a.arrow', compression='zstd').parent,
    'img2dataset Parquet': img2dataset_parquet,
    'Hugging Face Parquet': hugging_face_parquet,
    'tar shards': tars,
    'a pattern of tar shards': lambda folder: tars(folder) / '0000?.tar',
    'loose files': loose_files,
}


@pytest.mark.parametrize('layout', LAYOUTS.values(), ids=LAYOUTS)
def test_each_caption_meets_its_own_pixels_in_any_order(tmp_path, monkeypatch, layout):
    monkeypatch.chdir(tmp_path.parent)
    data = ImageCaptionDataset(os.path.relpath(layout(tmp_path)), pipeline=LOAD)
    data = pickle.loads(pickle.dumps(data))  # As a spawned worker gets it.
    assert len(data) == 5
    for row in (3, 0, 4, 1, 2):
        sample = data[row]
        assert (sample['text'], sample['img'].mean()) == (f'shade {SHADES[row]}', SHADES[row])
        assert sample['false_text'] != sample['text']


def test_plain_arrow_is_not_copied_into_the_index(tmp_path):
    data = ImageCaptionDataset(str(arrow(tmp_path / 'a.arrow')))
    assert data[0]['img_stored'].file == str(tmp_path / 'a.arrow')


@pytest.mark.parametrize('cut', [3584 + 1100, 3584 + 1536 + 100, 6144], ids=str)
def test_a_shard_cut_short_keeps_its_whole_samples_and_is_named(tmp_path, cut):
    shard = write_tar(tmp_path / 'a.tar', {n: (jpeg(n), 'x', '') for n in range(3)})
    shard.write_bytes(shard.read_bytes()[: cut + 3072])
    data = ImageCaptionDataset(str(shard), pipeline=LOAD, max_bad_records=1)
    assert 'a.tar is cut short or damaged' in data.notes[0]
    assert [data[row]['img'].mean() for row in range(len(data))] == [0, 1][: len(data)]


@pytest.mark.parametrize('name', ['a.arrow', 'a.parquet', 'a.tar'])
def test_a_file_of_noise_is_named(tmp_path, name):
    with pytest.raises(InputError, match=f'{name} is .*damaged'):
        ImageCaptionDataset(str(write(tmp_path / name, b'noise' * 999)))


EXPECTED = [('1.jpg', '"Two" dogs'), ('2.jpg', 'A cat')]


@pytest.mark.parametrize(
    ('name', 'content'),
    [
        ('results.token', '1.jpg#0\t"Two" dogs\n2.jpg#4\tA cat\n'),
        ('results.csv', 'image_name| comment_number| comment\n'
                        '1.jpg| 0| "Two" dogs\n2.jpg| 4   A cat'),
        ('albef.json', [dict(image='1.jpg', caption='"Two" dogs', image_id=0),
                        dict(image='2.jpg', caption=['A cat'])]),
        ('train_annot.json', EXPECTED),
    ],
)  # fmt: skip
def test_lists_of_named_images(tmp_path, name, content):
    assert pairs(write(tmp_path / name, content)) == EXPECTED


@pytest.mark.parametrize('row', ['{text}\t{url}\n', '{url}\t{text}\r\n'], ids=['3M', '12M'])
@pytest.mark.parametrize('header', [False, True])
def test_conceptual_captions_follow_what_was_downloaded(tmp_path, row, header):
    rows = [row.format(text=f'"a" {n}', url=f'http://a.test/{n}') for n in range(3)]
    file = write(
        tmp_path / 'cc.tsv', row.format(text='caption', url='url') * header + ''.join(rows)
    )
    with pytest.raises(InputError, match='None of the 3 images has been downloaded'):
        ImageCaptionDataset(str(file))
    write(tmp_path / '00000/000000002.jpg', jpeg(0))
    data = ImageCaptionDataset(str(file))
    assert [record['text'] for record in data.load_data_list()] == ['"a" 2']
    assert 'left out 2 record(s) whose image was never downloaded.' in data.notes
    write(tmp_path / '00000/000000002.json', dict(url='http://a.test/1'))
    with pytest.raises(InputError, match=r'is for http://a.test/2, but .* came from'):
        ImageCaptionDataset(str(file))


def test_a_broken_line_does_not_shift_later_captions(tmp_path):
    file = write(tmp_path / 'cc.tsv', 'a\thttp://a.test/0\nb\nc\thttp://a.test/1\n')
    with pytest.raises(InputError, match='line 2 is not a caption and a URL'):
        pairs(file)


def test_sbu_in_both_official_forms(tmp_path):
    urls = [f'http://static.flickr.com/27/{n}_b0f291553e.jpg' for n in (1, 2)]
    write(tmp_path / '2_b0f291553e.jpg', jpeg(0))
    write(tmp_path / 'SBU_urls.txt', '\n'.join(urls) + '\n')
    as_text = write(tmp_path / 'SBU_captions.txt', 'one\ntwo\n')
    as_json = write(tmp_path / 'sbu.json', dict(image_urls=urls, captions=['one', 'two']))
    assert pairs(as_text) == pairs(as_json) == [('2_b0f291553e.jpg', 'two')]
    with pytest.raises(InputError, match='1 captions for 2 URLs'):
        pairs(write(as_text, 'one\n'))


def test_an_index_is_reused_until_its_files_change_or_it_is_damaged(tmp_path, monkeypatch):
    builds, finish = [], index._Writer.finish
    monkeypatch.setattr(index._Writer, 'finish', lambda self: builds.append(1) or finish(self))

    def opened():
        data = ImageCaptionDataset(str(tmp_path))
        return data, (len(builds), len(data), data[0]['text'])

    loose_files(tmp_path)
    assert opened()[1] == opened()[1] == (1, 5, 'shade 10')
    write(tmp_path / '00000/010.txt', 'edited')
    assert opened()[1] == (2, 5, 'edited')
    (tmp_path / '00000/250.JPG').unlink()
    data, facts = opened()
    assert facts == (3, 4, 'edited')
    data.index.path.write_bytes(data.index.path.read_bytes()[:-20])
    assert opened()[1] == (4, 4, 'edited')


def test_a_cache_that_cannot_be_written_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv('VLC_MM_CACHE', str(write(tmp_path / 'a_file', '')))
    with pytest.raises(InputError, match='Set VLC_MM_CACHE'):
        ImageCaptionDataset(str(arrow(tmp_path / 'a.arrow')))


_TEXTS = st.text(st.characters(exclude_categories=['Cs']), min_size=1, max_size=6).map(str.strip)


@given(st.lists(st.tuples(st.sampled_from(['a', 'b/é', 'c']), _TEXTS.filter(bool)), min_size=1))
def test_the_index_holds_exactly_what_was_read(tmp_path_factory, rows):
    file = tmp_path_factory.mktemp('index') / 'a.jsonl'
    write_lines(file, [dict(image=image, caption=text) for image, text in rows])
    opened = ImageCaptionDataset(str(file), lazy_init=True).open_index()
    assert [(opened[row].image, opened[row].text) for row in range(len(opened))] == rows
    known = {(image, text.lower()) for image, text in rows}
    for image in ('a', 'b/é', 'c'):
        for _, text in rows:
            assert opened.has_pair(image, text) == ((image, text.lower()) in known)


def test_many_damaged_shards_are_an_error_and_a_passing_fault_is_not_kept(tmp_path, monkeypatch):
    for number in range(3):
        arrow(tmp_path / f'{number}.arrow')
    with monkeypatch.context() as patch:
        patch.setattr(pa, 'memory_map', Mock(side_effect=OSError(errno.EIO, 'I/O error')))
        with pytest.raises(InputError, match='Check the disk'):
            ImageCaptionDataset(str(tmp_path))
    assert len(ImageCaptionDataset(str(tmp_path))) == 15
    write(tmp_path / '1.arrow', b'noise' * 99)
    with pytest.raises(InputError, match='1 of 3 shards are damaged'):
        ImageCaptionDataset(str(tmp_path))


def test_an_open_index_is_unharmed_by_a_newer_one(tmp_path):
    older = ImageCaptionDataset(str(img2dataset_parquet(tmp_path)), pipeline=LOAD)
    table = pa.table(dict(caption=['shade 99'], key=['z'], jpg=[jpeg(99)]))
    parquet.write_table(table, tmp_path / '0.parquet')
    newer = ImageCaptionDataset(str(tmp_path), pipeline=LOAD)
    assert newer.index.path == older.index.path
    assert (older[0]['img'].mean(), newer[0]['img'].mean()) == (10, 99)
