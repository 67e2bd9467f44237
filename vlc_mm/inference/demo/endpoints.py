"""The demo's HTTP API, which Gradio serves beside the page.

- `/find` takes `photo`, `phrases` and an optional `min_score`, and returns `Findings.to_dict`.
- `/ground` takes a photo and one phrase. It returns two small pictures and a line of text, which
  is the error message if the input is bad.
"""

import os
from typing import Any

import gradio as gr

from vlc_mm.errors import InputError
from vlc_mm.inference.demo.finder import Finder, Upload, collect_warnings, split_phrases
from vlc_mm.inference.objects import BoxFilter
from vlc_mm.inference.predictor import run_queries
from vlc_mm.inference.queries import Query

# The events that share this name run one at a time.
QUEUE = 'model'


def _add_ground(finder: Finder) -> None:
    # Clients may pass these as param_0 and param_1, which is what Gradio calls unnamed arguments.
    def ground(*inputs: Any) -> tuple:
        photo, phrase = inputs
        if photo is None:
            return None, None, 'Drop a photo first.'
        try:
            with collect_warnings() as messages:
                [(_, result)] = run_queries(
                    finder.batcher, 'ground', [Query((photo,), phrase or '')]
                )
        except InputError as error:
            return None, None, str(error).replace(photo, os.path.basename(photo))
        outlined, heat = result.panels()
        return outlined.picture, heat.picture, '\n'.join([result.summary, *messages])

    image = gr.Image(label='Photo', type='filepath', image_mode=None, visible=False)
    stock_preprocess = image.preprocess

    def get_path(payload: Any) -> str | None:
        # Gradio would open the file with Pillow, which fails on HEIC and on very large photos.
        is_file = payload and payload.path and not (payload.url or '').startswith('data:')
        return payload.path if is_file else stock_preprocess(payload)

    image.preprocess = get_path  # For a subclass, Gradio would write a .pyi file beside this one.
    inputs = [image, gr.Textbox(label='Phrase', visible=False)]
    outputs = [gr.Image(label=name, format='png', visible=False) for name in ('Box', 'Heat map')]
    outputs.append(gr.Textbox(label='Result', visible=False))
    gr.Button(visible=False).click(ground, inputs, outputs, api_name='ground', concurrency_id=QUEUE)


def _add_find(finder: Finder) -> None:
    def find(photo: str | None, phrases: Any, min_score: float | None = None) -> dict[str, Any]:
        """Find a list of phrases in a photo. `min_score` replaces the model's threshold."""
        try:
            BoxFilter(min_score)
            if photo is None:
                raise InputError('No photo is given. Upload one.')
            phrases = split_phrases(phrases) if isinstance(phrases, str) else phrases
            if not isinstance(phrases, list) or not all(isinstance(p, str) for p in phrases):
                raise InputError('phrases is not a list of strings. Give one.')
            findings = finder.find(Upload.read(str(photo)), phrases)
        except InputError as error:
            raise gr.Error(str(error), print_exception=False) from error
        return findings.to_dict(finder.min_score if min_score is None else min_score)

    inputs = [gr.File(visible=False), gr.JSON(visible=False), gr.Number(None, visible=False)]
    output = gr.JSON(visible=False)
    gr.Button(visible=False).click(find, inputs, output, api_name='find', concurrency_id=QUEUE)


def add_endpoints(finder: Finder) -> None:
    """Add the endpoints to the open `gradio.Blocks`.

    Call this before adding any other event, because a client may call `/ground` by its index, 0.
    """
    _add_ground(finder)
    _add_find(finder)
