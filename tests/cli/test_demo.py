"""The demo page and its HTTP API. The tests share one server and one browser."""

import base64
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.browser import opened_page
from tests.manual import block
from tests.shelf import write_with_threshold
from tests.support import ROOT
from vlc_mm import Predictor

pytestmark = pytest.mark.slow

pytest.importorskip('gradio')
gradio_client = pytest.importorskip('gradio_client')
expect = pytest.importorskip('playwright.sync_api').expect

HEIC = ROOT / 'tests/datasets/sideways.heic'
PHRASES = ['the red circle', 'the blue square']
UNREADABLE = 'is damaged or is not an image, so try a JPEG, PNG or HEIC photo.'
SEND_FILE = """(target, [kind, name, text]) => {
    const data = new DataTransfer();
    data.items.add(new File([Uint8Array.from(text, (char) => char.charCodeAt(0))], name));
    const box = target.getBoundingClientRect();
    const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
    document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2).dispatchEvent(
        kind == 'drop' ? new DragEvent(kind, options) : new ClipboardEvent(kind, options));
}"""


@contextmanager
def serving(checkpoint, folder):
    """Yield the page's address, with Gradio's variables set against it. Ctrl-C then stops it."""
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    variables = dict(GRADIO_SERVER_NAME='127.0.0.2', GRADIO_TEMP_DIR=str(folder / 'uploads'))
    arguments = [sys.executable, '-m', 'vlc_mm', 'demo', checkpoint, '--port', str(port)]
    options = dict(stdout=subprocess.PIPE, text=True, env={**os.environ, **variables}, cwd=folder)
    with subprocess.Popen([*arguments, '--max-upload-mb', '1'], **options) as server:
        try:
            yield re.search(r'http://\S+', server.stdout.readline())[0]
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
            assert not os.listdir(folder / 'uploads')
        finally:
            server.kill()


@pytest.fixture(scope='module')
def demo(shelf, scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp('demo')
    checkpoint = write_with_threshold(folder / 'grounding.pth', scenes, 0.123, knows_absence=False)
    shutil.copy(shelf / 'photos/3.jpg', folder / 'photo.jpg')  # It is stored on its side.
    Image.open(shelf / 'photos/1.jpg').resize((1500, 900)).save(folder / 'large.jpg')
    with serving(checkpoint, folder) as url:
        yield SimpleNamespace(url=url, folder=folder, model=Predictor(checkpoint))


@pytest.fixture(scope='module')
def browser_page():
    with opened_page() as page:
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        yield page


@pytest.fixture
def page(demo, browser_page, monkeypatch):
    """The page as the last test left it, since loading it takes seconds."""
    monkeypatch.chdir(demo.folder)
    browser_page.set_viewport_size(dict(width=1280, height=900))
    if not browser_page.url.startswith(demo.url):
        browser_page.goto(demo.url)
    yield browser_page
    assert browser_page.blocked == []


@pytest.fixture(scope='module')
def client(demo):
    options = dict(verbose=False, analytics_enabled=False, download_files=demo.folder / 'fetched')
    yield (client := gradio_client.Client(demo.url, **options))
    client.close()


def upload(page, name, content=None):
    content = Path(name).read_bytes() if content is None else content
    file = dict(name=Path(name).name, mimeType='application/octet-stream', buffer=content)
    page.locator('#drop input[type=file]').set_input_files(file)


def send(page, kind, name, content):
    """Drop or paste a file on the middle of the photo."""
    page.locator('#drop input[type=file]').wait_for(state='attached')
    page.locator('#picture').scroll_into_view_if_needed()
    page.locator('#picture').evaluate(SEND_FILE, [kind, name, content.decode('latin-1')])


def find(page, text):
    page.get_by_label('What to find').fill(text)
    page.get_by_role('button', name='Find', exact=True).click()


def show(page, name='photo.jpg', phrases=PHRASES[:1]):
    """Load a photo, and wait for the result of some phrases."""
    page.get_by_label('What to find').fill('; '.join(phrases))
    with page.expect_response('**/queue/join*'):
        upload(page, name)
    expect(page.locator('#result')).to_contain_text(Path(name).name)
    expect(page.locator('.finding bdi')).to_have_text(phrases)
    expect(page.locator('#message p')).to_have_count(0)


def set_threshold(page, value):
    page.get_by_label('number input for Threshold').fill(str(value))


def expect_boxes(page, *results):
    pairs = [pair for each in results for pair in zip(each.boxes, each.scores, strict=True)]
    rows = [[str(n), *(f'{x:.0f}' for x in b), f'{s:.2f}'] for n, (b, s) in enumerate(pairs, 1)]
    expect(page.locator('.finding td')).to_have_text([cell for row in rows for cell in row])


def test_a_first_visit_has_examples_that_work(demo, page):
    page.goto(demo.url)
    expect(page.get_by_label('What to find')).to_have_attribute('placeholder', '; '.join(PHRASES))
    expect(page.locator('#vocabulary')).to_contain_text(re.compile('only these words: .* circle'))
    find(page, PHRASES[0])
    expect(page.locator('#message')).to_have_text('Add a photo first.')
    for example in page.locator('#examples button').all():
        example.click()
        expect(page.locator('.finding bdi')).to_have_text(example.inner_text())
        expect(page.locator('#message p')).to_have_count(0)
    expect(page.locator('#picture img')).to_be_visible()


def test_a_bad_file_gives_one_sentence_and_the_photo_stays(page):
    show(page)
    picture = page.locator('#picture img').get_attribute('src')
    Image.open('photo.jpg').save(png := io.BytesIO(), 'PNG')
    for name, content in [('a.jpg', Path('photo.jpg').read_bytes()), ('a.png', png.getvalue())]:
        upload(page, name, content[:-300])
        expect(page.locator('#message')).to_have_text(f'{name} {UNREADABLE}')
    send(page, 'drop', 'notes.txt', b'Buy milk')
    expect(page.locator('#message')).to_have_text(f'notes.txt {UNREADABLE}')
    for kind in ('choose', 'drop', 'paste'):
        name, content = f'<b>{kind}.jpg', bytes(2**20 + 1)
        upload(page, name, content) if kind == 'choose' else send(page, kind, name, content)
        message = f'{name} is over 1 MB, so use a smaller photo.'
        expect(page.locator('#too-large')).to_have_text(message)
    expect(page.locator('.toast-body')).to_have_count(0)
    expect(page.locator('#picture img')).to_have_attribute('src', picture)
    expect(page.locator('#result')).to_contain_text('photo.jpg')
    show(page, phrases=PHRASES)
    expect(page.locator('#too-large')).to_be_hidden()


def test_a_second_photo_replaces_the_result_and_may_be_heic(demo, page):
    show(page)
    send(page, 'drop', 'IMG_1.HEIC', HEIC.read_bytes())
    expect(page.locator('#result')).to_contain_text(re.compile(r'IMG_1.HEIC\s+\(64\s.\s96\)'))
    expect_boxes(page, demo.model.ground(HEIC, PHRASES[0]))
    picture = page.locator('#picture img').get_attribute('src')
    page.get_by_label('What to find').fill('')
    send(page, 'paste', 'pasted.jpg', Path('photo.jpg').read_bytes())
    expect(page.locator('.finding')).to_have_count(0)
    expect(page.locator('#heat img').first).to_be_hidden()
    expect(page.locator('#picture img')).not_to_have_attribute('src', picture)


def test_the_result_is_explained_and_follows_the_slider(demo, page):
    show(page, phrases=PHRASES)
    results = demo.model.ground('photo.jpg', PHRASES)
    assert len(results[0].boxes) > 1
    expect_boxes(page, *results)
    headings = ['Box', 'Left', 'Top', 'Right', 'Bottom', 'Score']
    expect(page.locator('.finding').first.locator('th')).to_have_text(headings)
    expect(page.locator('.verdict')).to_have_text([f'Found {len(r.boxes)}' for r in results])
    expect(page.locator('#result')).to_contain_text('The score, from 0 to 1, says')
    expect(page.locator('#result')).to_contain_text('not trained to detect absent objects')
    expect(page.locator('#legend')).to_have_text(re.compile(r'Score 0\s+Score 1'))
    expect(page.locator('#heat img')).to_have_count(2)
    shown = page.request.get(page.locator('#picture img').get_attribute('src')).body()
    pixels = np.array(Image.open(io.BytesIO(shown)), int)
    for finding in page.locator('.finding').all():  # Each phrase's color is in the picture.
        color = re.findall(r'\d+', finding.evaluate('e => getComputedStyle(e).borderLeftColor'))
        assert (np.abs(pixels - np.array(color, int)).max(axis=2) < 30).sum() > 500
    set_threshold(page, 1)
    expect(page.locator('.verdict')).to_have_text(['Not found'] * 2)
    top_score = int(100 * results[0].scores[0]) / 100  # Rounded up, it could equal the threshold.
    expect(page.locator('.finding').first).to_contain_text(f'{top_score:.2f}, is below')
    set_threshold(page, 0.12)
    expect_boxes(page, *results)


def download_all(page):
    page.get_by_role('button', name='Download pictures').click()
    page.locator('#downloads a').first.wait_for()
    links = page.locator('#downloads a').evaluate_all('all => all.map(a => [a.download, a.href])')
    with page.expect_download() as started:
        page.locator('#downloads a').first.click()
    assert started.value.suggested_filename == links[0][0]
    return {name: io.BytesIO(page.request.get(url).body()) for name, url in links}


def test_downloads_are_full_size_and_have_distinct_names(demo, page):
    show(page, 'large.jpg', PHRASES)
    files, results = download_all(page), demo.model.ground('large.jpg', PHRASES)
    stems = ['large_1_the-red-circle', 'large_2_the-blue-square']
    each = [f'{s}_{kind}' for s in stems for kind in ('boxes.jpg', 'heat-map.jpg', 'mask.png')]
    assert list(files) == ['large_results.json', 'large_all-boxes.jpg', *each]
    saved = json.load(files.pop('large_results.json'))
    assert {Image.open(file).size for file in files.values()} == {(1500, 900)}
    assert (saved['image'], saved['width'], saved['min_score']) == ('large.jpg', 1500, 0.123)
    for stem, entry, result in zip(stems, saved['results'], results, strict=True):
        np.testing.assert_allclose(entry['boxes'], result.boxes, atol=1e-3)
        mask = np.array(Image.open(files[f'{stem}_mask.png']))
        assert np.array_equal(mask, 255 * result.masks.any(axis=0))


def test_a_users_text_stays_text(page):
    show(page)
    phrases = ['<b>red</b> <img src=x> **a**', '${7 * 7} {{ 7 }} $x^2$ ../a']
    find(page, '; '.join(phrases))
    expect(page.locator('.finding bdi')).to_have_text(phrases)
    expect(page.locator('#heat .caption-label')).to_have_text(phrases)
    expect(page.locator('#message p').first).to_contain_text(phrases[0])
    assert page.locator('bdi *, .message *, .caption-label *').count() == 0
    assert all(re.fullmatch(r'[\w-]+\.[a-z]+', name) for name in download_all(page))


def test_a_phone_shows_the_photo_the_phrase_and_the_message_together(page):
    page.set_viewport_size(dict(width=390, height=844))
    show(page)
    find(page, 'the red circle and ' * 40)
    expect(page.locator('#message')).to_contain_text('is cut to')
    page.evaluate('scrollTo(0, 0)')
    for name in ('#picture', '#phrases', '#message'):
        expect(page.locator(name)).to_be_in_viewport(ratio=1)
    for element in page.locator('.finding table, .verdict, #heat').all():
        box = element.bounding_box()
        assert 0 <= box['x'] < box['x'] + box['width'] <= 390
    assert page.evaluate('document.documentElement.scrollWidth') == 390


def test_a_threshold_above_one_gives_no_error_dump(page):
    show(page)
    set_threshold(page, 50)
    expect(page.locator('.finding')).to_contain_text('Not found')
    expect(page.get_by_text('Error', exact=True)).to_have_count(0)
    set_threshold(page, 0.12)


def test_the_server_is_private(demo, page, command):
    assert demo.url.startswith('http://127.0.0.1:')
    assert page.request.get(f'{demo.url}config').json()['analytics_enabled'] is False
    outside = page.request.get(f'{demo.url}gradio_api/file={demo.folder / "grounding.pth"}')
    assert outside.status == 403
    port = demo.url.rstrip('/').rpartition(':')[2]
    assert '--port' in command(f'demo grounding.pth --port {port}', status=2)[1][-1]


@pytest.mark.filterwarnings('ignore:.*absent')
def test_the_manuals_http_example(demo, monkeypatch):
    monkeypatch.chdir(demo.folder)
    monkeypatch.setenv('GRADIO_ANALYTICS_ENABLED', 'False')
    monkeypatch.setenv('HF_HUB_DISABLE_TELEMETRY', '1')
    code = block('docs/demo.md', 'python', 'Client').replace('http://127.0.0.1:7860', demo.url)
    exec(code, names := {})
    names['client'].close()
    expected = demo.model.ground('photo.jpg', PHRASES, min_score=0.5)
    for entry, result in zip(names['answer']['results'], expected, strict=True):
        assert (entry['text'], entry['found']) == (result.text, bool(result.boxes))
        np.testing.assert_allclose(entry['boxes'], result.boxes, atol=1e-3)
        np.testing.assert_allclose(entry['scores'], result.scores, atol=1e-5)


def test_find_explains_bad_input(demo, client):
    photo = gradio_client.handle_file(HEIC)
    answer = client.predict(photo, 'the red dog', api_name='/find')
    assert answer['min_score'] == 0.123 and "know 'dog'" in answer['warnings'][0]
    (demo.folder / 'notes.txt').write_text('Buy milk')
    (demo.folder / 'huge.jpg').write_bytes(bytes(2**20 + 1))
    notes, huge = (gradio_client.handle_file(demo.folder / n) for n in ('notes.txt', 'huge.jpg'))
    for inputs, message in [
        ((notes, PHRASES), f'^notes.txt {UNREADABLE}'),
        ((huge, PHRASES), 'exceeds the maximum file size'),
        ((photo, [7]), 'not a list of strings'),
        ((photo, ['a'] * 9), 'at most 8'),
        ((photo, PHRASES, 2), 'between 0 and 1'),
    ]:
        with pytest.raises(Exception, match=message):
            client.predict(*inputs, api_name='/find')


def test_ground_answers_as_it_did_when_it_was_released(demo, client):
    def ground(photo, phrase):
        return client.predict(param_0=photo, param_1=phrase, api_name='/ground')

    assert set(client.view_api(return_format='dict')['named_endpoints']) == {'/ground', '/find'}
    path = demo.folder / 'photo.jpg'
    expected, photo = demo.model.ground(path, PHRASES[0]), gradio_client.handle_file(path)
    *pictures, text = client.predict(photo, PHRASES[0], fn_index=0)
    assert text == expected.summary
    for picture, panel in zip(pictures, expected.panels(), strict=True):
        assert np.array_equal(Image.open(picture), panel.picture)
    assert ground(photo, ' ') == (None, None, 'The text is empty. Write one.')
    assert ground(None, 'a') == (None, None, 'Drop a photo first.')
    inline = dict(url=f'data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}')
    assert ground(inline, PHRASES[0])[2].startswith('box [')
    assert ground(gradio_client.handle_file(HEIC), PHRASES[0])[2].startswith('box [')


@pytest.mark.extended
def test_a_model_with_no_threshold_gives_its_best_box_or_all(desk, browser_page):
    page, model = browser_page, Predictor('grounding.pth')
    with serving('grounding.pth', desk) as url:
        page.goto(url)
        show(page, 'photos/3.jpg')
        expect(page.locator('.verdict')).to_have_text('Best match')
        expect_boxes(page, model.ground('photos/3.jpg', PHRASES[0]))
        page.get_by_label('Show every object').check()
        set_threshold(page, 1)
        expect(page.locator('.verdict')).to_have_text('Not found')
        page.goto('about:blank')


def test_another_task_or_no_room_for_uploads_is_refused(desk, command):
    [line] = command('demo vqa.pth', status=2)[1]
    assert 'cannot ground a phrase' in line
    assert 'upload limit is 0' in command('demo grounding.pth --max-upload-mb 0', status=2)[1][0]
