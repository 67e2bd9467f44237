"""MkDocs hooks that lay the site out like the repository, and fill in the reference pages.

Each page keeps its path from the repository's root, so one relative link works both on the site
and on a git host.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from reference_pages import Reference

_ASSETS = Path(__file__).with_name('assets')
_PAGES_OUTSIDE_DOCS = ('README.md', 'CONTRIBUTING.md', 'configs/README.md')
_LINK_TARGET = re.compile(r'\]\(([^)#:\s]+)[)#]')
_PICTURES = ('.png', '.jpg', '.gif', '.svg', '.webp')
# In a reference page, this comment and the note after it are replaced with the generated text.
_GENERATED = re.compile(r'<!-- generated: (.+?) -->.*', re.DOTALL)
# Factors on search scores. A guide answers a question better than a list of arguments does.
_FOLDER_BOOSTS = {'docs/reference': 0.1, 'configs': 0.1}
# A main section answers better than one of its subsections, or than the top of its page.
_MINOR_HEADING_BOOST = 0.4


def _list_linked_files(root: Path, pages: list[str]) -> set[str]:
    """List the files in the repository, other than pages, that `pages` link to."""
    targets = {
        posixpath.normpath(posixpath.join(posixpath.dirname(page), target))
        for page in pages
        for target in _LINK_TARGET.findall((root / page).read_text(encoding='utf-8'))
    }
    inside = (target for target in targets if not target.startswith(('/', '../')))
    return {target for target in inside if (root / target).is_file() and target[-3:] != '.md'}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Replace the files of docs/ with the pages and linked files of the whole repository."""
    root = Path(config.config_file_path).parent
    pages = [*_PAGES_OUTSIDE_DOCS, *(f'docs/{f.src_uri}' for f in files.documentation_pages())]
    result = Files([file for file in files if file.src_dir != config.docs_dir])  # The theme's.
    for path in [*pages, *sorted(_list_linked_files(root, pages))]:
        # A browser shows a .txt file, but offers to download a config or a license.
        target = None if path.endswith(('.md', *_PICTURES)) else f'{path}.txt'
        result.append(File(path, str(root), config.site_dir, False, dest_uri=target))
    for asset in _ASSETS.iterdir():
        result.append(File(f'assets/{asset.name}', str(_ASSETS.parent), config.site_dir, False))
    return result


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Generate the text of a reference page."""
    if not (marker := _GENERATED.search(markdown)):
        return markdown
    handler = config.plugins['mkdocstrings'].get_handler('python')  # type: ignore[attr-defined]
    package = handler.collect('vlc_mm', handler.get_options({}))  # It is parsed only once.
    return markdown[: marker.start()] + Reference(package).write_page(marker[1])


def on_page_context(context: object, page: Page, config: MkDocsConfig, nav: object) -> None:
    """Weight the entries that the search plugin has just made for the headings of a page."""
    folder = posixpath.dirname(page.file.src_uri)
    main = {page.url + section.url for title in page.toc for section in title.children}
    if folder == 'docs/tutorials':  # A tutorial is read from the top.
        main = {page.url}
    search = config.plugins['material/search']
    for entry in search.search_index.entries:  # type: ignore[attr-defined]
        if entry['location'].partition('#')[0] == page.url:
            heading_boost = 1 if entry['location'] in main else _MINOR_HEADING_BOOST
            entry['boost'] = _FOLDER_BOOSTS.get(folder, 1) * heading_boost
