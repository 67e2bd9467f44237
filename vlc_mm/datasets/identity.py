"""Recognises one photo across data sets and machines, by its path, its COCO id and its URL."""

import hashlib
import os
import re
from collections.abc import Sequence

_COCO_NAME = re.compile(r'(?:^|[/_])(000000\d{6})(?:\.\w+)?$')
_COCO_URL = re.compile(r'mscoco\.org/images/(\d+)$|cocodataset\.org/\w+/\w*?(\d{12})\.jpg$')
# Flickr serves a photo from many hosts and in many sizes, always as ID_SECRET.
_FLICKR_URL = re.compile(r'flickr\.com/(?:\d+/)*(\d+)_[0-9a-f]+')
_FLICKR_NAME = re.compile(r'(?:^|/)(\d+)_[0-9a-f]{10}(?:_\w)?\.\w+$')
_FLICKR30K_NAME = re.compile(r'(?:flickr30k|f30k).*/(\d+)\.jpg$', re.IGNORECASE)


def digest(text: str) -> int:
    """Return a 64-bit hash of a text, which is the same in every process and on every machine."""
    encoded = text.encode(errors='surrogatepass')
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), 'little')


def compute_portable_key(name: str, folders: Sequence[str]) -> int:
    """Hash a photo's path so that the result stays the same when the data is moved.

    Args:
        name: The path, as the annotations give it.
        folders: Absolute paths. The first that holds the photo is left out of the hash.
    """
    name = os.path.normpath(name)
    folder = next((folder for folder in folders if name.startswith(f'{folder}/')), None)
    return digest(name if folder is None else name[len(folder) + 1 :])


def make_flickr_url(photo_id: int | str) -> str:
    """Return the stand-in for every URL of the Flickr photo with this id."""
    return f'flickr:{photo_id}'


def _normalise_url(url: str) -> str:
    """Remove what does not change the photo: the scheme, "www.", the fragment, a Flickr size."""
    if flickr := _FLICKR_URL.search(url):
        return make_flickr_url(flickr[1])
    host, slash, rest = url.strip().split('://', 1)[-1].partition('#')[0].partition('/')
    return host.lower().removeprefix('www.') + slash + rest


def compute_photo_keys(path: str, url: str = '', coco_id: int | None = None) -> tuple[int, int]:
    """Compute the two keys by which a photo is recognised in another data set.

    Args:
        path: The photo's path, which may follow COCO's or Flickr's naming.
        url: Its address, if known.
        coco_id: Its COCO id, if known. Otherwise it is looked for in the path and the URL.

    Returns:
        The COCO id plus 1, and a hash of the normalised URL. Each is 0 where it is unknown.
    """
    if coco_id is None and (match := _COCO_NAME.search(path) or _COCO_URL.search(url)):
        coco_id = int(match[match.lastindex or 1])
    if not url and (match := _FLICKR_NAME.search(path) or _FLICKR30K_NAME.search(path)):
        url = make_flickr_url(match[1])
    return 0 if coco_id is None else coco_id + 1, digest(_normalise_url(url)) if url else 0
