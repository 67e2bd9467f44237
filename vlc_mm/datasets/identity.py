"""Recognises one photo across data sets, by its COCO id and its URL."""

import hashlib
import re

_COCO_NAME = re.compile(r'(?:^|[/_])(000000\d{6})(?:\.\w+)?$')
_COCO_URL = re.compile(r'mscoco\.org/images/(\d+)$|cocodataset\.org/\w+/\w*?(\d{12})\.jpg$')
# Flickr serves a photo from many hosts and in many sizes, always as ID_SECRET.
_FLICKR_URL = re.compile(r'flickr\.com/(?:\d+/)*(\d+)_[0-9a-f]+')
_FLICKR_NAME = re.compile(r'(?:^|/)(\d+)_[0-9a-f]{10}(?:_\w)?\.\w+$')
_FLICKR30K_NAME = re.compile(r'(?:flickr30k|f30k).*/(\d+)\.jpg$', re.IGNORECASE)


def digest(text: str) -> int:
    encoded = text.encode(errors='surrogatepass')
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), 'little')


def flickr_url(photo_id: int | str) -> str:
    return f'flickr:{photo_id}'


def _canonical(url: str) -> str:
    if flickr := _FLICKR_URL.search(url):
        return flickr_url(flickr[1])
    host, slash, rest = url.strip().split('://', 1)[-1].partition('#')[0].partition('/')
    return host.lower().removeprefix('www.') + slash + rest


def photo_keys(path: str, url: str = '', coco_id: int | None = None) -> tuple[int, int]:
    """A key for the COCO id and one for the URL, each 0 where it is unknown."""
    if coco_id is None and (found := _COCO_NAME.search(path) or _COCO_URL.search(url)):
        coco_id = int(found[found.lastindex or 1])
    if not url and (found := _FLICKR_NAME.search(path) or _FLICKR30K_NAME.search(path)):
        url = flickr_url(found[1])
    return 0 if coco_id is None else coco_id + 1, digest(_canonical(url)) if url else 0
