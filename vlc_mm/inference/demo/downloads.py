"""Write the files that the demo page offers for download."""

import json
from pathlib import Path

from PIL import Image

from vlc_mm.datasets.images import read_photo
from vlc_mm.inference.demo import drawing
from vlc_mm.inference.demo.finder import Findings, explain_unreadable
from vlc_mm.text.words import split_words

_MAX_NAME_BYTES = 40


def _to_file_name(text: str) -> str:
    """Keep the first letters and digits of a user's text, with hyphens between the words."""
    name = '-'.join(split_words(text))
    return name.encode()[:_MAX_NAME_BYTES].decode(errors='ignore').rstrip('-')


def write_downloads(findings: Findings, min_score: float | None, folder: Path) -> list[str]:
    """Write the JSON, and each phrase's boxes, heat map and mask, and return the paths.

    The pictures have the size of the photo, or a quarter of it above 100 megapixels. Several
    phrases also get one picture with all their boxes.

    Args:
        findings: The model's candidates.
        min_score: The threshold, or None for each phrase's best box.
        folder: An existing folder to write into.
    """
    with explain_unreadable(findings.photo.path):
        photo = Image.fromarray(read_photo(findings.photo.path).pixels[..., ::-1])
    stem, results = _to_file_name(Path(findings.photo.name).stem), findings.select(min_score)
    paths: list[str] = []

    def add(*parts: str) -> Path:
        paths.append(str(folder / '_'.join(filter(None, [stem, *parts]))))
        return Path(paths[-1])

    text = json.dumps(findings.to_dict(min_score), indent=2, ensure_ascii=False)
    add('results.json').write_text(f'{text}\n', 'utf-8')
    jpeg = dict(quality=95, subsampling=0)
    if len(results) > 1:
        drawing.draw_objects(photo, results).save(add('all-boxes.jpg'), 'JPEG', **jpeg)
    for index, result in enumerate(results):
        # The number keeps the names distinct when two phrases start alike.
        name = [str(index + 1) if len(results) > 1 else '', _to_file_name(result.text or '')]
        drawing.draw_objects(photo, results, index).save(add(*name, 'boxes.jpg'), 'JPEG', **jpeg)
        drawing.draw_heat_map(photo, result).save(add(*name, 'heat-map.jpg'), 'JPEG', **jpeg)
        drawing.draw_mask(result, photo.size).save(add(*name, 'mask.png'))
    return paths
