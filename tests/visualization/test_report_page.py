import json

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.browser import opened_page
from tests.evaluation.predictions import draw_captions, draw_categories, draw_expressions
from tests.visualization.reports import SIZE, WHOLE, dump_samples, record, render

pytestmark = pytest.mark.slow


@pytest.fixture(scope='module')
def browser_page():
    with opened_page() as page:
        yield page


@pytest.fixture
def page(browser_page):
    browser_page.errors.clear()
    browser_page.set_viewport_size(dict(width=1280, height=900))
    return browser_page


def test_text_stays_text_and_nothing_is_fetched(page, tmp_path, caplog):
    texts = [
        '</bdi></svg><script>document.title = "ran"</script>',
        '"><img src=absent.png onerror="document.title = 1">',
        '{{ 7 * 7 }} $x^2$ &amp; <!--',
        '\u202eהכלב الأحمر 🐕',
        'half \ud83d a\x00pair',
    ]
    shown = [*texts[:-1], 'half \ufffd a\ufffdpair']
    Image.new('RGB', SIZE[::-1], 'blue').save(photo := tmp_path / '<b>&"$.png')
    rows = [record(text=text, split=text, img_path=text) for text in texts]
    rows[0].update(img_path=str(photo), segmentation=WHOLE, pred_masks=[WHOLE])
    render(tmp_path, [*rows, record(pred_bboxes=rows[0]['gt_bboxes'])], '<i>&amp;.json')
    assert f'warning: {shown[-1]} does not exist.' in caplog.messages
    requests = []
    page.on('request', lambda request: requests.append(request.url))
    page.goto(url := (tmp_path / 'out.html').as_uri())
    assert page.title() == 'Grounding report: <i>&amp;.json'
    assert page.locator('.phrase').all_text_contents() == shown
    assert page.locator('#splits tbody th').all_text_contents() == [*shown, 'val']
    assert page.locator('.file').first.text_content() == photo.name
    assert page.locator('script, img, bdi *').count() == 0
    overall = page.locator('#splits tfoot td').all_text_contents()
    assert overall == ['6', '0.1667', '1.0000', '1.0000']
    bar, line = (page.locator(f'#area .{kind}').bounding_box() for kind in ('bar', 'overall'))
    assert bar['x'] + bar['width'] == pytest.approx(line['x'] + 1, abs=1)

    frame = page.locator('figure image').first.bounding_box()
    scale = frame['width'] / SIZE[1]
    for kind, expected in (('true', [10, 10, 40, 30]), ('predicted', [60, 20, 30, 30])):
        box = page.locator(f'figure .{kind}').first.evaluate('e => e.getBoundingClientRect()')
        box.update(x=box['x'] - frame['x'], y=box['y'] - frame['y'])
        place = [box[key] / scale for key in ('x', 'y', 'width', 'height')]
        assert place == pytest.approx(expected, abs=1)
    photo, heat = (
        cv2.imdecode(np.frombuffer(each.screenshot(), np.uint8), cv2.IMREAD_COLOR)
        for each in page.locator('figure image').all()[:2]
    )
    assert photo[8, 8].tolist() == pytest.approx([255, 0, 0], abs=9)
    assert heat[-8, -8].mean() > 150 > 30 > heat[8, -8].mean()
    assert [each for each in requests if not each.startswith('data:')] == [url]
    assert page.blocked == page.errors == []

    # Were markup ever to get through, the policy would still stop it.
    page.evaluate("""() => document.body.append(
        Object.assign(document.createElement('script'), {text: 'window.ran = true'}))""")
    assert page.evaluate('window.ran') is None
    assert 'Content Security Policy' in page.errors[0]


def test_failing_words_and_phrases_are_named(page, tmp_path):
    right = dict(pred_bboxes=record()['gt_bboxes'])
    rows = [record(text='the cat', img_path=f'{n}', **right) for n in range(60)]
    rows += [record(text='the <i>Left</i> cat', img_path=f'{n}') for n in range(9)]
    rows += [record(text='the <i>Left</i> cat', img_path='9', **right), record(text='the yak')]
    render(tmp_path, rows)
    page.goto((tmp_path / 'out.html').as_uri())
    assert page.locator('#words .term').all_text_contents() == ['left', 'i']
    assert page.locator('#phrases .term').all_text_contents() == ['i left i cat']
    first = page.locator('#words tbody tr').first
    assert first.locator('small').text_content() == 'the <i>Left</i> cat'
    assert first.locator('td').all_text_contents() == ['9 of 10', '', '90%']
    assert page.locator('.terms i').count() == 0


def test_a_phone_shows_every_table_and_label_in_full(page, tmp_path):
    samples = draw_expressions(30, split='val') + draw_categories(6, split='instances')
    samples += draw_captions(3, split='captions')
    rows = json.loads(dump_samples(samples, tmp_path / 'a.json').read_text())
    render(tmp_path, rows + [record(text='x' * 300, img_path=f'{n}') for n in range(20)], worst=2)
    page.set_viewport_size(dict(width=390, height=844))
    page.goto((tmp_path / 'out.html').as_uri())
    assert page.locator('#words .term').count() and page.locator('#splits thead th').count() > 10
    assert (
        page.locator('html, .panel').evaluate_all(
            'all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.id)'
        )
        == []
    )
    sizes = page.locator('th, td, p, small').evaluate_all(
        'all => all.map(e => parseFloat(getComputedStyle(e).fontSize))'
    )
    assert min(sizes) >= 12 and page.locator('.panel svg').count() == 0
    label = (
        page.locator('#splits td').nth(1).evaluate("e => getComputedStyle(e, ':before').content")
    )
    assert label == '"F1"'
