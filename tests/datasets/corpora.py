"""Tiny copies of the paper's corpora in their official layouts, with known overlaps."""

import io
import json
import pickle
import tarfile

from PIL import Image


def jpeg(shade):
    buffer = io.BytesIO()
    Image.new('L', (24, 16), shade).save(buffer, 'JPEG')
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_tar(path, samples):
    """`samples` maps a key to its image's bytes, its caption and its URL."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, 'w') as archive:
        for key, (image, text, url) in samples.items():
            facts = json.dumps(dict(caption=text, url=url, key=key, status='success'))
            for suffix, data in (('jpg', image), ('json', facts.encode()), ('txt', text.encode())):
                member = tarfile.TarInfo(f'{key}.{suffix}')
                member.size, member.mtime = len(data), 0.5  # A fraction makes PAX headers.
                archive.addfile(member, io.BytesIO(data))
    return path


def coco_name(number):
    return f'COCO_train2014_{number:012d}.jpg'


def _karpathy(dataset, entries, **extra):
    images = [
        dict(filename=name, split=split, sentences=[dict(raw=f'{dataset} {n} ')], **extra)
        for n, (name, split) in entries.items()
    ]
    return dict(dataset=dataset, images=images)


def write_corpora(root):
    """COCO's photo n is Flickr's 900 + n, and Visual Genome's 10 + n.

    Held out: COCO 3 and 4 (Karpathy), COCO 2 (RefCOCO), Flickr 905, which is COCO 5 (Flickr30K),
    and one web address (NLVR2).
    """
    splits = {1: 'train', 2: 'train', 3: 'val', 4: 'test', 5: 'train', 6: 'restval'}
    for n in splits:
        write(root / 'coco/train2014' / coco_name(n), jpeg(n))
    entries = {n: (coco_name(n), split) for n, split in splits.items()}
    write(root / 'coco/dataset_coco.json', _karpathy('coco', entries, filepath='train2014'))
    url = 'http://farm9.staticflickr.com/8186/{}_4e622c8349_z.jpg'
    images = [dict(id=n, file_name=coco_name(n), flickr_url=url.format(900 + n)) for n in splits]
    captions = [dict(id=n, image_id=n, caption='x') for n in splits]
    write(
        root / 'coco/annotations/captions_train2014.json', dict(images=images, annotations=captions)
    )
    refs = [dict(image_id=1, split='train'), dict(image_id=2, split='testA')]
    write(root / 'coco/refcoco/refs(unc).p', pickle.dumps(refs))
    nlvr2 = dict(left_url='https://www.Example.com/Held.jpg', right_url='http://example.com/b.jpg')
    asked = dict(split='val', image_id=9999, question_id='q', question='Why?', choices=['a', 'b'])
    write(root / 'coco/aokvqa_v1p0_val.json', json.dumps([asked]))
    write(root / 'nlvr2/dev.json', json.dumps(nlvr2) + '\n' + json.dumps(nlvr2))

    flickr = {800: ('800.jpg', 'train'), 903: ('903.jpg', 'train'), 905: ('905.jpg', 'test')}
    write(root / 'flickr30k/dataset_flickr30k.json', _karpathy('flickr30k', flickr))
    for name, _ in flickr.values():
        write(root / 'flickr30k/images' / name, jpeg(0))

    folders = {11: 'VG_100K', 12: 'VG_100K_2', 13: 'VG_100K', 19: 'VG_100K_2'}
    info = [
        dict(image_id=n, url=f'https://vg.test/{folder}/{n}.jpg', coco_id=n - 10, flickr_id=None)
        for n, folder in folders.items()
    ]
    info[-1]['coco_id'] = None
    write(root / 'vg/image_data.json', info)
    for n, folder in folders.items():
        write(root / f'vg/{folder}/{n}.jpg', jpeg(n))
    phrases = {n: [dict(phrase=p) for p in (f'vg {n}', '', f'vg {n} ')] for n in folders}
    write(root / 'vg/region_descriptions.json', [dict(id=n, regions=phrases[n]) for n in folders])
    questions = [dict(id=n, qas=[dict(question=f'vgqa {n}?', answer='Yes.')]) for n in folders]
    write(root / 'vg/question_answers.json', [dict(id=19, qas=[]), *questions])
    gqa = {f'0{n}': dict(imageId=str(n), question=f'gqa {n}?', answer='no') for n in folders}
    write(root / 'gqa/train_balanced_questions.json', gqa)

    asked = [dict(image_id=n, question_id=n, question=f'vqa {n}?') for n in (1, 2, 4)]
    content = dict(data_subtype='train2014', questions=asked)
    write(root / 'vqa/v2_OpenEnded_mscoco_train2014_questions.json', content)
    answers = [dict(question_id=n, multiple_choice_answer='net') for n in (4, 2, 1)]
    write(root / 'vqa/v2_mscoco_train2014_annotations.json', dict(annotations=answers))

    web = {'kept': 'http://example.com/held.jpg', 'held': 'http://example.com/Held.jpg'}
    write_tar(root / 'cc3m/00000.tar', {k: (jpeg(1), f'cc {k}', url) for k, url in web.items()})
    sbu = 'http://static.flickr.com/2723/{}_b0f291553e.jpg'
    write_tar(root / 'sbu/00000.tar', {n: (jpeg(2), f'sbu {n}', sbu.format(n)) for n in (700, 904)})

    narratives = [dict(image_id=n, annotator_id=1, caption=f'oi {n}') for n in ('aa', 'bb')]
    lines = '\n'.join(map(json.dumps, narratives))
    write(root / 'open_images/open_images_train_v6_captions.jsonl', lines)
    original = 'https://c1.staticflickr.com/5/4129/{}_46d356fcd6_o.jpg'
    table = f'ImageID,OriginalURL\naa,{original.format(600)}\nbb,{original.format(902)}\n'
    write(root / 'open_images/train-images-boxable-with-rotation.csv', table)
    for name in ('aa', 'bb'):
        write(root / f'open_images/train/{name}.jpg', jpeg(3))
