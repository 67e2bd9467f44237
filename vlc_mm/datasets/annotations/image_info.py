"""Tables that give a corpus's photos their URLs and COCO ids."""

from pathlib import Path
from typing import NamedTuple

from vlc_mm.datasets.annotations.fields import expecting
from vlc_mm.datasets.annotations.text_files import read_json, read_table
from vlc_mm.datasets.identity import make_flickr_url


class ImageInfo(NamedTuple):
    """A photo's URL and, in Visual Genome, its COCO id and the folder that it unpacks into."""

    url: str
    coco_id: int | None = None
    folder: str = ''


def read_image_info(path: Path) -> dict[str, ImageInfo]:
    """Read Visual Genome's `image_data.json`, or Open Images' CSV of URLs, by image id."""
    if path.suffix.lower() != '.json':
        columns = {'imageid', 'originalurl'}
        rows = read_table(path, lambda names: columns <= set(names), 'ImageID,OriginalURL')
        return {row['imageid']: ImageInfo(row['originalurl']) for _, row in rows}
    with expecting(str(path), "Visual Genome's image_data.json"):
        return {
            str(image['image_id'] if 'image_id' in image else image['id']): ImageInfo(
                make_flickr_url(image['flickr_id']) if image.get('flickr_id') else image['url'],
                None if image.get('coco_id') is None else int(image['coco_id']),
                image['url'].split('/')[-2],
            )
            for image in read_json(path)
        }
