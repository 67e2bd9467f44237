"""The Gradio page of `vlc-mm demo`: drop a photo and type a phrase to see where it is."""

import os
import warnings
from typing import Any

from vlc_mm.errors import InputError, import_extra
from vlc_mm.inference.batching import InferenceBatcher
from vlc_mm.inference.model import load_inference_model
from vlc_mm.inference.objects import BoxFilter
from vlc_mm.inference.predictor import run_queries
from vlc_mm.inference.queries import Query, read_image

_LOOPBACK = ('127.0.0.1', 'localhost', '::1', '[::1]')
_HOUR = 3600
# The notice itself has the checkpoint's path, which the page's visitors should not see.
_ABSENCE_NOTE = (
    'This model was never taught that an object can be absent, so a box does not show that it is '
    'there.'
)


def _ground(
    batcher: InferenceBatcher, photo: str | None, phrase: str | None, min_score: float | None = None
) -> tuple:
    """Return the page's outputs: the boxes and masks, the heat map, and a text with warnings."""
    if photo is None:
        return None, None, 'Drop a photo first.'
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always', UserWarning)
        try:
            query = Query((read_image(photo)[..., ::-1],), phrase or '')
            [(_, result)] = run_queries(batcher, 'ground', [query], BoxFilter(min_score))
        except InputError as error:
            return None, None, str(error).replace(photo, os.path.basename(photo))
    messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
    outlined, heat = result.panels()
    return outlined.picture, heat.picture, '\n'.join([result.summary, *messages])


def _build_page(gradio: Any, batcher: InferenceBatcher) -> Any:
    with gradio.Blocks(title='VLC', analytics_enabled=False, delete_cache=(_HOUR, _HOUR)) as page:
        gradio.Markdown('# VLC\nDrop a photo, and say what to find in it.')
        with gradio.Row(equal_height=True):
            # Taken as an unconverted file, the photo is decoded exactly as on the command line.
            upload = dict(type='filepath', image_mode=None, sources=['upload', 'clipboard'])
            photo = gradio.Image(label='Photo', height=380, buttons=[], **upload)
            display = dict(format='png', height=380, interactive=False, buttons=['download'])
            outlined = gradio.Image(label='Boxes and masks', elem_id='outlined', **display)
            heat = gradio.Image(label='Heat map', elem_id='heat', **display)
        with gradio.Row(equal_height=True):
            phrase = gradio.Textbox(label='Phrase', placeholder='the dog on the left', scale=4)
            button = gradio.Button('Find', variant='primary', scale=1)
        result = gradio.Textbox(label='Result', interactive=False, lines=2)
        events, inputs = [button.click, phrase.submit], [photo, phrase]
        if (min_score := getattr(batcher.inference_model.model, 'min_score', None)) is not None:
            inputs.append(gradio.Slider(0, 1, min_score, step=0.01, label='Least score'))
            events.append(inputs[-1].release)
        if batcher.inference_model.absence_notice:
            gradio.Markdown(_ABSENCE_NOTE)
        gradio.on(
            events,
            lambda photo, phrase, min_score=None: _ground(batcher, photo, phrase, min_score),
            inputs,
            [outlined, heat, result],
            api_name='ground',
        )
    return page


def serve(checkpoint: str, host: str, port: int | None, **options: Any) -> None:
    """Serve the page until interrupted, with Gradio's analytics and sharing turned off.

    Args:
        checkpoint: A grounding checkpoint.
        host: The address to listen on. Any but a loopback address gets a warning.
        port: With None, the first free port from 7860.
        **options: As for `load_inference_model`.
    """
    os.environ['GRADIO_ANALYTICS_ENABLED'] = 'False'
    gradio = import_extra('gradio', 'demo')
    inference_model = load_inference_model(checkpoint, **options)
    inference_model.require('ground')
    if host not in _LOOPBACK:
        warnings.warn(f'Anyone who can reach {host} can use this page.', stacklevel=1)
    # Gradio's own fonts come from the network.
    theme = gradio.themes.Default(font=['system-ui', 'sans-serif'], font_mono=['monospace'])
    private = dict(share=False, enable_monitoring=False, mcp_server=False, run_history=False)
    page = _build_page(gradio, InferenceBatcher(inference_model))
    try:
        _, url, _ = page.launch(
            server_name=host,
            server_port=port,
            theme=theme,
            footer_links=[],
            max_file_size='100mb',
            ssr_mode=False,
            show_error=True,
            quiet=True,
            prevent_thread_lock=True,
            **private,
        )
    except (OSError, OverflowError) as error:
        raise InputError(
            f'The page cannot be served at {host}, port {port or "7860 and up"}. Give another '
            '--port or --host.'
        ) from error
    print(f'Open {url} in a browser. Ctrl-C stops the page.', flush=True)
    page.block_thread()
