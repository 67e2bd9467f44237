import io
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.browser import opened_page
from tests.shelf import write_with_threshold
from vlc_mm import Predictor

pytestmark = pytest.mark.slow

pytest.importorskip('gradio')


@pytest.fixture
def served(desk, scenes):
    """The page's address and its server's process, with Gradio's variables set against it."""
    write_with_threshold('grounding.pth', scenes, 0.123, knows_absence=False)
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    variables = dict(GRADIO_SERVER_NAME='127.0.0.2', GRADIO_TEMP_DIR=str(desk / 'uploads'))
    arguments = [sys.executable, '-m', 'vlc_mm', 'demo', 'grounding.pth', '--port', str(port)]
    env = {**os.environ, **variables}
    # Tests started in a shell's background ignore Ctrl-C, and the server would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            yield re.search(r'http://\S+', server.stdout.readline())[0], server
        finally:
            server.kill()


def test_the_page_in_a_browser(served, command):
    url, server = served
    assert url.startswith('http://127.0.0.1:')
    expected = Predictor('grounding.pth').ground('photos/3.jpg', 'the red circle')
    with opened_page() as page:
        from playwright.sync_api import expect

        def find(phrase, answer):
            page.get_by_label('Phrase').fill(phrase)
            page.get_by_role('button', name='Find').click()
            expect(page.get_by_label('Result')).to_have_value(answer, timeout=60_000)

        page.set_default_timeout(120_000)
        page.goto(url)
        find('the red circle', 'Drop a photo first.')
        page.locator('input[type=file]').first.set_input_files('photos/3.jpg')
        page.locator('img[src*="3.jpg"]').wait_for()
        find(' ', 'The text is empty. Write one.')
        find('the red circle', expected.summary)
        for name, panel in zip(('outlined', 'heat'), expected.panels(), strict=True):
            shown = page.request.get(page.locator(f'#{name} img').get_attribute('src')).body()
            assert np.array_equal(Image.open(io.BytesIO(shown)), panel.picture)
        expect(page.get_by_text('never taught that an object can be absent')).to_be_visible()
        page.get_by_label('number input for Least score').fill('1')
        find('the red circle', 'not found')
        find('<b>red</b>' + ' red' * 50, re.compile("is cut to '<b>red</b>"))
        assert page.request.get(f'{url}config').json()['analytics_enabled'] is False
        outside = page.request.get(f'{url}gradio_api/file={Path("grounding.pth").absolute()}')
        assert outside.status == 403
        assert page.blocked == []

    port = url.rstrip('/').rpartition(':')[2]
    assert '--port' in command(f'demo grounding.pth --port {port}', status=2)[1][-1]
    server.send_signal(signal.SIGINT)
    assert server.wait(60) == 0


def test_another_task_is_refused(desk, command):
    [line] = command('demo vqa.pth', status=2)[1]
    assert 'cannot ground a phrase' in line
