"""A page in headless Chromium that can reach only files and this machine's loopback."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

_PROGRAMS = ('chromium', 'chromium-browser', 'google-chrome', 'google-chrome-stable')
_LOOPBACK = ('localhost', '127.0.0.1', '::1')
_FLAGS = [
    '--disable-background-networking',
    '--disable-component-update',
    '--disable-sync',
    '--no-pings',
    '--no-proxy-server',
    # Routing does not see Chromium's own requests, or a page's hints to connect early.
    '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1, EXCLUDE ::1',
]


def _is_outside(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme not in ('file', 'data', 'blob') and parts.hostname not in _LOOPBACK


@contextmanager
def opened_page(width: int = 1280, height: int = 900) -> Iterator:
    """Yield a Playwright page with two more attributes, which fill as it is used.

    `page.blocked` lists the URLs of the requests that were aborted, and `page.errors` the
    console's errors and the uncaught exceptions.
    """
    playwright = pytest.importorskip('playwright.sync_api')
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if program is None:
        pytest.skip('Chromium is not on PATH')
    blocked: list[str] = []
    errors: list[str] = []

    def abort(route):
        blocked.append(route.request.url)
        route.abort()

    def note(message):
        if message.type == 'error':
            errors.append(message.text)

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=_FLAGS)
        try:
            size = dict(width=width, height=height)
            context = browser.new_context(viewport=size, service_workers='block')
            context.route(_is_outside, abort)
            # A socket that the handler does not connect goes nowhere.
            context.route_web_socket(_is_outside, lambda socket: blocked.append(socket.url))
            page = context.new_page()
            page.on('console', note)
            page.on('pageerror', lambda error: errors.append(str(error)))
            page.blocked, page.errors = blocked, errors
            yield page
        finally:
            browser.close()
