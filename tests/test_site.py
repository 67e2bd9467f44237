"""The site that `make docs` builds."""

import html
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from threading import Thread

import mmpretrain.registry
import pytest
import yaml
from mmengine import Registry

from tests.browser import opened_page
from tests.support import ROOT
from vlc_mm.cli import build_parser
from vlc_mm.datasets.formats import FORMATS
from vlc_mm.training.signatures import inspect_arguments

pytest.importorskip('mkdocs')
pytestmark = pytest.mark.slow

ANSWERS = {
    'learning rate': 'docs/training.html#learning-rate',
    'fine-tune': 'docs/tutorials/fine-tune.html',
    'freeze': 'docs/training.html#freeze-layers',
    'LoRA': 'docs/lora.html',
    'embedding': 'docs/inference.html#embeddings',
    'best checkpoint': 'docs/training.html#the-best-checkpoint',
    'GPU memory': 'docs/gpus.html#gpu-memory',
}


def build(root, site):
    command = [sys.executable, '-m', 'mkdocs', 'build', '--site-dir', site]
    variables = {**os.environ, 'NO_MKDOCS_2_WARNING': '1'}
    return subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)


@pytest.fixture(scope='module')
def built(tmp_path_factory):
    site = tmp_path_factory.mktemp('site')
    return site, build(ROOT, site)


@pytest.fixture(scope='module')
def site(built):
    """The pages, which are written even if a link is broken."""
    assert (built[0] / 'search/search_index.json').is_file(), built[1].stderr
    return built[0]


@pytest.fixture(scope='module')
def sections(site):
    """The HTML under each heading of the reference, by the heading's anchor."""
    pages = ''.join(page.read_text() for page in site.glob('docs/reference/*.html'))
    return dict(re.findall(r'<h\d id="([^"]+)"(.*?)(?=<h\d |</article>)', pages, re.DOTALL))


@pytest.fixture(scope='module')
def page(site):
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(('127.0.0.1', 0), handler) as server, opened_page() as page:
        Thread(target=server.serve_forever, daemon=True).start()
        page.goto(f'http://127.0.0.1:{server.server_port}/')
        yield page
        server.shutdown()


def plain(markup):
    return html.unescape(re.sub('<[^>]*>', '', markup))


def anchor_of(definition):
    return f'{definition.__module__}.{definition.__qualname__}'


def is_ours(definition):
    return getattr(definition, '__module__', '').startswith('vlc_mm.')


def signatures_from(anchor, sections):
    """The signature in a section, and those in the sections of the base classes that it names."""
    signature = re.search(r'class="doc-signature.*?</code>', sections[anchor], re.DOTALL)
    base = re.search(r'accepts the arguments of <a [^>]*href="[\w.-]*#([^"]+)"', sections[anchor])
    text = plain(signature[0]) if signature else ''
    return text + (signatures_from(base[1], sections) if base else '')


def commands(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for subparser in action.choices.values():
                yield from commands(subparser)


def test_it_builds_with_no_broken_link(built):
    assert built[1].returncode == 0, built[1].stderr


@pytest.mark.parametrize(
    ('links', 'broken'),
    [
        ('[a](../README.md#first-steps) [b](../configs/mine.py)', []),
        (
            '[a](lost.md) [b](../README.md#last-steps) [c](../configs/lost.py) ![d](lost.png)',
            ['lost.md', '#last-steps', 'lost.py', 'lost.png'],
        ),
        ('[a](#lost)', ['#lost']),
    ],
    ids=['none', 'several', 'an anchor alone'],
)
def test_a_broken_link_fails_the_build(tmp_path, links, broken):
    shutil.copytree(ROOT / 'tools/docs', tmp_path / 'tools/docs')
    pages = ['README.md', 'CONTRIBUTING.md', 'configs/README.md', 'docs/guide.md']
    for name in [*pages, 'configs/mine.py']:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('# First steps\n')
    (tmp_path / 'docs/guide.md').write_text(links)
    config = (ROOT / 'mkdocs.yml').read_text()
    config = re.sub(r'^nav:\n( .*\n)+', yaml.dump(dict(nav=pages)), config, flags=re.MULTILINE)
    (tmp_path / 'mkdocs.yml').write_text(config)

    done = build(tmp_path, tmp_path / 'site')
    assert done.returncode == bool(broken), done.stderr
    warnings = re.findall('^WARNING.*', done.stderr, re.MULTILINE)
    assert len(warnings) == len(broken) and all(link in ''.join(warnings) for link in broken)


def test_every_component_is_listed_with_its_arguments_and_defaults(sections):
    registries = [r for r in vars(mmpretrain.registry).values() if isinstance(r, Registry)]
    components = {n: c for r in registries for n, c in r.module_dict.items() if is_ours(c)}
    components.pop('AmpOptimWrapper', None)  # Our stand-in for MMEngine's own.
    assert {'VLCGrounding', 'ShardedAdamW', 'LoadPhoto'} < set(components)
    for name, component in components.items():
        assert re.search(rf'>\s*{name}\s*<', sections[anchor_of(component)]), name
        listed = signatures_from(anchor_of(component), sections)
        owners = filter(is_ours, getattr(component, '__mro__', ()))
        functions = [vars(cls)['__init__'] for cls in owners if '__init__' in vars(cls)]
        ours = {key for function in functions for key in inspect.getargs(function.__code__).args}
        for key, parameter in inspect_arguments(component).parameters.items():
            if key not in ours:  # The section links to another library's class.
                continue
            default = ''
            if type(parameter.default) in (bool, int, str, type(None)):
                default = '=' + re.escape(repr(parameter.default)).replace("'", '[\'"]')
            assert re.search(rf'\b{key}\b{default}', listed), (name, key, parameter.default)


def test_arguments_for_another_library_lead_to_its_class(sections):
    text = plain(sections['vlc_mm.engine.checkpoint_hook.SafeCheckpointHook'])
    assert 'also accepts the arguments of mmengine.hooks.CheckpointHook' in text


def test_every_annotation_format_is_described(sections):
    for name, kind in FORMATS.module_dict.items():
        if is_ours(kind):
            words = re.findall(r'[a-z]+', kind.__doc__.splitlines()[0])
            assert words and all(word in plain(sections[name]) for word in words), name


@pytest.mark.parametrize('suffix', ['', '.apis', '.datasets.formats', '.models', '.ops'])
def test_the_public_api_is_listed_with_its_methods(sections, suffix):
    package = import_module(f'vlc_mm{suffix}')
    for definition in filter(is_ours, (getattr(package, name) for name in package.__all__)):
        assert anchor_of(definition) in sections
        for name, member in vars(definition).items():
            if inspect.isfunction(member) and member.__name__ == name and name[0] != '_':
                assert anchor_of(member) in sections


def test_every_command_is_listed_with_its_flags(sections):
    for parser in commands(build_parser()):
        if ' ' in parser.prog:
            text = plain(sections[parser.prog.replace(' ', '-')])
            flags = re.findall(r'^  (--[\w-]+)', parser.format_help(), re.MULTILINE)
            assert all(flag in text for flag in flags), parser.prog


def test_the_examples_in_the_help_parse():
    descriptions = '\n'.join(parser.description for parser in commands(build_parser()))
    examples = re.findall('^ +vlc-mm (.*)', descriptions, re.MULTILINE)
    assert examples
    for example in examples:
        build_parser().parse_args(shlex.split(example))


def test_no_page_loads_anything_from_the_network(site):
    for file in site.rglob('*.html'):
        assert not re.findall(r'<(?!a )\w+ [^>]*(?:src|href)="(?:https?:)?//', file.read_text())


def test_no_markdown_is_left_unrendered(site):
    """GitHub accepts some lists, tables and fences that Python-Markdown prints as plain text."""
    for file in site.rglob('*.html'):
        [article] = re.findall('<article.*</article>', file.read_text(), re.DOTALL)
        prose = re.sub('<code.*?</code>', '', article, flags=re.DOTALL)
        assert not re.findall(r'^ *(?:[-*] |\d\. |\|---|```).*', prose, re.MULTILINE), file.name


@pytest.mark.parametrize(('query', 'answer'), ANSWERS.items(), ids=ANSWERS)
def test_a_search_leads_to_the_answer(page, query, answer):
    field = page.get_by_role('textbox', name='Search')
    results = page.locator('.md-search-result__item')
    for text, state in (('', 'detached'), (query, 'visible')):
        field.fill(text)
        field.press('End')  # The search listens for keys.
        results.first.wait_for(state=state)
    # A result is a page with its best sections. Its other sections are folded away.
    read_links = 'item => [...item.querySelectorAll(":scope > a")].map(link => link.href)'
    links = [link for result in results.all()[:3] for link in result.evaluate(read_links)]
    assert page.url + answer in [re.sub(r'\?[^#]*', '', link) for link in links]
    assert '/reference/' not in links[0]
    assert (page.blocked, page.errors) == ([], [])
