"""Lay out the demo page, and connect its events."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import gradio as gr
from jinja2 import Environment, PackageLoader, StrictUndefined

from vlc_mm.errors import InputError
from vlc_mm.inference.demo import drawing
from vlc_mm.inference.demo.downloads import write_downloads
from vlc_mm.inference.demo.endpoints import QUEUE, add_endpoints
from vlc_mm.inference.demo.examples import choose_examples
from vlc_mm.inference.demo.finder import Finder, Findings, Upload, shorten, split_phrases
from vlc_mm.ops.instances import DEFAULT_MIN_SCORE

_HOUR = 3600
_EXPIRED = 'The result has expired on the server, so add the photo again.'
_ENVIRONMENT = Environment(
    loader=PackageLoader(__package__, 'assets'), autoescape=True, undefined=StrictUndefined
)
_ENVIRONMENT.filters['shorten'] = shorten
# All the page's HTML comes from these macros, which escape the user's text.
_HTML: Any = _ENVIRONMENT.get_template('parts.html').module


@dataclass
class _Visit:
    """What one browser tab has loaded. Moving the slider reuses `findings`."""

    photo: Upload | None = None
    findings: Findings | None = None


class _Page:
    """The page's components and event handlers. Create it inside a `gradio.Blocks`.

    A handler receives a dict from each input component to its value. It returns a dict from
    components to their new values.
    """

    def __init__(self, finder: Finder, max_upload_mb: int) -> None:
        self.finder, self.examples = finder, choose_examples(finder.tokenizer)
        self.visit = gr.State(_Visit(), time_to_live=_HOUR)
        gr.HTML(_HTML.heading(self.examples))
        with gr.Row():
            with gr.Column(scale=6, min_width=300):
                self._add_photo(max_upload_mb)
            with gr.Column(scale=5, min_width=300):
                self._add_controls()
                self.table = gr.HTML(elem_id='result')
                gr.HTML(_HTML.vocabulary(self.examples.words), elem_id='vocabulary')
        with gr.Column(visible=False) as self.details:
            self.legend = gr.HTML(elem_id='legend')
            layout = dict(object_fit='contain', buttons=[], interactive=False, format='jpeg')
            self.heat_maps = gr.Gallery(elem_id='heat', show_label=False, **layout)
            self.save_button = gr.Button('Download pictures, masks and JSON')
            self.downloads = gr.File(label='Downloads', elem_id='downloads', visible=False)
        self._connect()

    def _add_photo(self, max_upload_mb: int) -> None:
        # `gr.Image` cannot be the input: it drops its photo before it checks the next file, and
        # browsers cannot show HEIC. So the style sheet lays an invisible `gr.File` over it.
        with gr.Column(elem_id='stage'):
            display = dict(show_label=False, interactive=False, buttons=[], format='jpeg')
            self.picture = gr.Image(elem_id='picture', **display)
            self.drop = gr.File(elem_id='drop', label='Photo', show_label=False)
        gr.HTML(_HTML.upload_hint(max_upload_mb))

    def _add_controls(self) -> None:
        self.phrases = gr.Textbox(
            label='What to find',
            info='Separate several phrases with semicolons.',
            placeholder='; '.join(self.examples.phrases[:2]),
            max_lines=3,
            elem_id='phrases',
        )
        self.find_button = gr.Button('Find', variant='primary')
        self.message = gr.HTML(elem_id='message')
        with gr.Row(elem_id='examples', visible=bool(self.examples.phrases)):
            gr.HTML('Examples:')
            self.example_buttons = [gr.Button(text, size='sm') for text in self.examples.phrases]
        has_threshold = self.finder.min_score is not None
        is_optional = not has_threshold and self.finder.has_useful_scores
        self.use_threshold = gr.Checkbox(
            has_threshold, label='Show every object above a threshold', visible=is_optional
        )
        self.threshold = gr.Slider(
            minimum=0,
            maximum=1,
            value=round(self._default_threshold, 2),
            step=0.01,
            label='Threshold',
            info='Lower it to find more objects. Raise it to get fewer wrong boxes.',
            visible=has_threshold,
        )
        # Gradio would cover the page with errors while a number such as 50 is being typed.
        vars(self.threshold)['preprocess'] = lambda value: value and min(max(value, 0), 1)

    def _connect(self) -> None:
        inputs = {self.visit, self.phrases, self.use_threshold, self.threshold, self.table}
        outputs = [self.visit, self.picture, self.drop, self.message, self.table, self.details]
        outputs += [self.legend, self.heat_maps, self.downloads, self.phrases]
        hidden = dict(api_visibility='private', show_progress='hidden')

        def on(events: list, handler: Callable[[dict], dict], *more: Any, **options: Any) -> None:
            def run(values: dict) -> dict:
                try:
                    return handler(values)
                except InputError as error:
                    return {self.message: _HTML.message(str(error))}

            options = dict(hidden, concurrency_id=QUEUE, trigger_mode='always_last') | options
            gr.on(events, run, inputs | set(more), outputs, **options)

        busy = dict(show_progress='minimal', show_progress_on=self.picture)
        on([self.drop.upload], self._load, self.drop, **busy)
        on([self.find_button.click, self.phrases.submit], self._find, **busy)
        on([self.threshold.change, self.use_threshold.input], self._refresh)
        on([self.save_button.click], self._save, **busy | dict(show_progress_on=self.heat_maps))
        for button in self.example_buttons:
            on([button.click], partial(self._try_example, button.value), **busy)
        self.use_threshold.input(
            lambda shown: gr.update(visible=shown), self.use_threshold, self.threshold, **hidden
        )

    @property
    def _default_threshold(self) -> float:
        return DEFAULT_MIN_SCORE if self.finder.min_score is None else self.finder.min_score

    def _get_min_score(self, values: dict) -> float | None:
        if not values[self.use_threshold]:
            return None
        # The slider rounds the model's threshold, and its number field can be empty.
        is_default = values[self.threshold] in (None, round(self._default_threshold, 2))
        return self._default_threshold if is_default else values[self.threshold]

    def _load(self, values: dict) -> dict:
        """Replace the photo and recompute the result, unless the new file is unreadable."""
        visit = values[self.visit]
        if values[self.drop] is None:
            return {self.drop: None}
        try:
            visit.photo, visit.findings = Upload.read(str(values[self.drop])), None
        except InputError as error:
            return {self.drop: None, self.message: _HTML.message(str(error))}
        has_phrases = split_phrases(values[self.phrases] or '')
        return {self.drop: None} | (self._find(values) if has_phrases else self._show(values))

    def _try_example(self, phrase: str, values: dict) -> dict:
        """Find an example phrase. A model of the drawn scenes also has an example image."""
        visit = values[self.visit]
        if visit.photo is None and self.examples.image is not None:
            self.examples.image.save(path := self._make_folder() / 'example.png')
            visit.photo = Upload.read(self.drop.move_resource_to_block_cache(path))
        if visit.photo is None:
            return {self.phrases: phrase, self.message: _HTML.message('Now add a photo.')}
        return self._find(values | {self.phrases: phrase}) | {self.phrases: phrase}

    def _find(self, values: dict) -> dict:
        visit = values[self.visit]
        if visit.photo is None:
            raise InputError(_EXPIRED if values[self.table] else 'Add a photo first.')
        visit.findings = None
        try:
            phrases = split_phrases(values[self.phrases] or '')
            visit.findings = self.finder.find(visit.photo, phrases)
        except InputError as error:
            return self._show(values) | {self.message: _HTML.message(str(error))}
        return self._show(values)

    def _refresh(self, values: dict) -> dict:
        if values[self.table] and values[self.visit].photo is None:
            raise InputError(_EXPIRED)
        return self._show(values) if values[self.visit].findings else {self.drop: gr.skip()}

    def _show(self, values: dict) -> dict:
        """Show the photo with its findings, or alone if there are none."""
        visit, min_score = values[self.visit], self._get_min_score(values)
        preview, findings = visit.photo.preview, visit.findings
        shown = {self.visit: visit, self.downloads: gr.update(value=None, visible=False)}
        shown[self.details] = gr.update(visible=findings is not None)
        if findings is None:
            return shown | {self.picture: preview, self.message: '', self.table: ''}
        results = findings.select(min_score)
        top_scores = [max(each.scores, default=0) for each in findings.candidates]
        rows = list(zip(results, drawing.COLORS, top_scores, strict=False))
        maps = [(drawing.draw_heat_map(preview, r), shorten(r.text or '')) for r in results]
        return shown | {
            self.picture: drawing.draw_objects(preview, results),
            self.message: _HTML.message(*findings.warnings),
            self.table: _HTML.results(rows, visit.photo, self.finder),
            self.legend: _HTML.legend(min_score is not None),
            self.heat_maps: maps,
        }

    def _make_folder(self) -> Path:
        """Create a folder in Gradio's cache, which deletes the files that it served in an hour."""
        Path(self.downloads.GRADIO_CACHE).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self.downloads.GRADIO_CACHE))

    def _save(self, values: dict) -> dict:
        if (findings := values[self.visit].findings) is None:
            raise InputError(_EXPIRED)
        paths = write_downloads(findings, self._get_min_score(values), self._make_folder())
        return {self.downloads: gr.update(value=paths, visible=True)}


def build_page(finder: Finder, max_upload_mb: int) -> Any:
    """Return the `gradio.Blocks` with the page and the HTTP API."""
    with gr.Blocks(title='VLC', analytics_enabled=False, delete_cache=(_HOUR, _HOUR)) as blocks:
        add_endpoints(finder)
        _Page(finder, max_upload_mb)
    return blocks


def make_appearance() -> dict[str, Any]:
    """Return the arguments of `Blocks.launch` that style the page."""
    assets = files(__package__) / 'assets'
    # Gradio's default fonts come from the network, and its hints are too pale to read.
    theme = gr.themes.Default(font=['system-ui', 'sans-serif'], font_mono=['monospace'])
    hints = dict(block_info_text_color='*neutral_500', block_info_text_color_dark='*neutral_400')
    return dict(
        theme=theme.set(**hints),
        css=(assets / 'style.css').read_text('utf-8'),
        head=f'<script>{(assets / "upload.js").read_text("utf-8")}</script>',
        footer_links=[],
    )
