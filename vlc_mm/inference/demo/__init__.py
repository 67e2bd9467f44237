"""The Gradio page of `vlc-mm demo`, which shows where phrases are in a photo.

`finder` runs the model, `drawing` and `downloads` turn its results into pictures and files, and
`examples` suggests phrases. Only `page` and `endpoints` import Gradio, which is an optional extra.
"""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vlc_mm.errors import InputError, import_extra, require_at_least
from vlc_mm.inference.demo.finder import Finder
from vlc_mm.inference.model import load_inference_model

_LOOPBACK = ('127.0.0.1', 'localhost', '::1', '[::1]')


@contextmanager
def _temporary_gradio_cache() -> Iterator[None]:
    """Delete the visitors' photos at exit. Gradio skips its own cleanup if a tab is still open."""
    if parent := os.environ.get('GRADIO_TEMP_DIR'):
        os.makedirs(parent, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent or None, ignore_cleanup_errors=True) as folder:
        os.environ['GRADIO_TEMP_DIR'] = folder
        try:
            yield
        finally:
            del os.environ['GRADIO_TEMP_DIR']
            if parent:
                os.environ['GRADIO_TEMP_DIR'] = parent


@_temporary_gradio_cache()
def serve(
    checkpoint: str, host: str, port: int | None, *, max_upload_mb: int = 100, **options: Any
) -> None:
    """Serve the page and its HTTP API until interrupted. Gradio's analytics and sharing are off.

    Args:
        checkpoint: A grounding checkpoint.
        host: The address to listen on. Anything but a loopback address gives a warning.
        port: The port to listen on, or None for the first free port from 7860.
        max_upload_mb: The largest file that can be uploaded, in megabytes of 2**20 bytes.
        **options: Arguments of `load_inference_model`.

    Raises:
        InputError: If Gradio is missing, the model cannot ground, or the port is not available.
    """
    require_at_least('The upload limit', max_upload_mb, 1)
    os.environ['GRADIO_ANALYTICS_ENABLED'] = 'False'
    import_extra('gradio', 'demo')
    from vlc_mm.inference.demo.page import build_page, make_appearance

    inference_model = load_inference_model(checkpoint, **options)
    inference_model.require('ground')
    if host not in _LOOPBACK:
        warnings.warn(f'Anyone who can reach {host} can use this page.', stacklevel=1)
    private = dict(share=False, enable_monitoring=False, mcp_server=False, run_history=False)
    page = build_page(Finder(inference_model), max_upload_mb)
    try:
        _, url, _ = page.launch(
            server_name=host,
            server_port=port,
            max_file_size=f'{max_upload_mb}mb',
            ssr_mode=False,
            show_error=True,
            quiet=True,
            prevent_thread_lock=True,
            **make_appearance(),
            **private,
        )
    except (OSError, OverflowError) as error:
        raise InputError(
            f'The page cannot be served at {host}, port {port or "7860 and up"}. Give another '
            '--port or --host.'
        ) from error
    print(f'Open {url} in a browser. Ctrl-C stops the page.', flush=True)
    page.block_thread()
