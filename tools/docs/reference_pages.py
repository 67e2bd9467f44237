"""Writes the reference pages as Markdown. mkdocstrings then renders each `:::` block in them."""

import ast
import json
import re
from collections.abc import Iterable, Iterator

import griffe
from command_help import write_commands
from components import (
    Component,
    find_base_constructor,
    find_components,
    passes_keywords_to_base,
    resolve_defaults,
)
from mkdocs.exceptions import PluginError

# The sections of each page. A component goes into the first section that has its registry, and
# whose package contains it.
_SECTIONS = {
    'models': [
        ('Tasks', 'MODELS', 'vlc_mm.models.tasks'),
        ('Backbones', 'MODELS', 'vlc_mm.models.backbones'),
        ('Heads', 'MODELS', 'vlc_mm.models.heads'),
        ('Captioning', 'MODELS', 'vlc_mm.captioning'),
        ('Other modules', 'MODELS', 'vlc_mm'),
    ],
    'datasets': [('Datasets', 'DATASETS', 'vlc_mm'), ('Transforms', 'TRANSFORMS', 'vlc_mm')],
    'engine': [
        ('Loops', 'LOOPS', 'vlc_mm'),
        ('Hooks', 'HOOKS', 'vlc_mm'),
        ('Optimizers', 'OPTIMIZERS', 'vlc_mm'),
        ('Optimizer wrappers', 'OPTIM_WRAPPERS', 'vlc_mm'),
        ('Schedulers', 'PARAM_SCHEDULERS', 'vlc_mm'),
    ],
    'metrics': [('Metrics', 'METRICS', 'vlc_mm')],
}
# The public surface, as docs/architecture.md defines it.
_PUBLIC_PACKAGES = ('', '.apis', '.datasets.formats', '.models', '.ops')
_PUBLIC_BASE_CLASSES = (
    'datasets.records.RecordDataset',
    'evaluation.base.GatheredMetric',
    'evaluation.submissions.SubmissionMetric',
    'models.backbones.staged.StagedBackbone',
)
# Modules whose classes the public functions return.
_RESULT_MODULES = ('inference.results', 'inference.embedding')
# Packages whose docstrings describe behavior that users rely on.
_DESCRIBED_PACKAGES = {
    'How checkpoints are loaded': 'checkpoints',
    'Patches for OpenMMLab': 'compat',
    'Integration with OpenMMLab': 'integration',
}
# Each stored format, with the modules and classes whose docstrings describe it.
_STORED_FORMATS = {
    'Checkpoint metadata': ['checkpoints.metadata', 'checkpoints.metadata.CheckpointMetadata'],
    'Training record': [
        'checkpoints.training_record',
        'checkpoints.training_record.TrainingRecord',
    ],
    'Training loop state': ['engine.loop_state', 'engine.loop_state.LoopState'],
    'ONNX files': ['export.onnx_file'],
    'COCO labels': ['inference.coco_labels'],
    'Caption index': ['datasets.index'],
    'Search index': ['inference.search_index', 'inference.search'],
    'Retrieval progress': ['engine.retrieval_loop', 'ops.ranking.Rankings'],
    'Feature shards': ['datasets.feature_store', 'datasets.feature_store.FeatureStore'],
}
_FORMAT_TASKS = {
    'captions': 'Captions',
    'grounding': 'Grounding',
    'questions': 'Questions',
}
_UPSTREAM_MANUALS = ('mmengine', 'mmcv', 'mmpretrain')
_NAME_IN_CODE = re.compile(r'(?<!\[)`(\w+)`')


def _render(path: str, level: int = 3, **options: object) -> str:
    """Return the block that makes mkdocstrings render one definition."""
    return f'::: {path}\n    options: {json.dumps(dict(options, heading_level=level))}'


def _get_docstring(definition: griffe.Object) -> str:
    return definition.docstring.value if definition.docstring else ''


def _link(target: griffe.Object | str) -> str:
    """Link to one of our definitions, or to the search for a class in its own library's manual."""
    if not isinstance(target, str):
        return f'[`{target.name}`][{target.path}]'
    library, *_, name = target.split('.')
    if library not in _UPSTREAM_MANUALS:
        return f'`{target}`'
    return f'[`{target}`](https://{library}.readthedocs.io/en/latest/search.html?q={name})'


def _find_argument_source(definition: griffe.Object) -> griffe.Class | str | None:
    """Find the base class that takes some or all of the arguments of a class."""
    if not isinstance(definition, griffe.Class):
        return None
    if '__init__' in definition.members and not passes_keywords_to_base(definition):
        return None
    return find_base_constructor(definition)


class Reference:
    """Writes the reference of a package that griffe has parsed."""

    def __init__(self, package: griffe.Module) -> None:
        resolve_defaults(package)
        self._package = package
        self._components = find_components(package)
        self._registered = {component.definition.path for component in self._components}
        self._exports = {
            f'vlc_mm{suffix}': list(self._find_exports(suffix)) for suffix in _PUBLIC_PACKAGES
        }
        self._public = {d.path for exports in self._exports.values() for d in exports}
        self._public |= {package[name].path for name in _PUBLIC_BASE_CLASSES}

    def write_page(self, page: str) -> str:
        """Return the generated part of the page that is named `page`.md."""
        other_pages = {
            'api': self._write_api,
            'commands': write_commands,
            'formats': self._write_formats,
            'stored-formats': self._write_stored_formats,
        }
        paragraphs = self._write_components(page) if page in _SECTIONS else other_pages[page]()
        return '\n\n'.join(paragraphs) + '\n'

    def _find_exports(self, suffix: str) -> Iterator[griffe.Object]:
        """Yield the classes and functions in the `__all__` of a subpackage."""
        module = self._package[suffix[1:]] if suffix else self._package
        by_name = {component.name: component.definition for component in self._components}
        for name in map(str, module.exports or ()):
            member = module.members.get(name) or by_name[name]  # Some are imported lazily.
            definition = member.final_target if isinstance(member, griffe.Alias) else member
            if not definition.is_attribute:
                yield definition

    def _place(self, component: Component) -> tuple[str, str]:
        """Return the page and the section of a component."""
        if component.registry == 'FORMATS':
            return 'formats', ''
        for page, sections in _SECTIONS.items():
            for title, registry, package in sections:
                if component.registry == registry and component.definition.path.startswith(package):
                    return page, title
        raise PluginError(
            f'{component.name} is in the registry {component.registry}, which no reference page '
            f'lists. Add that registry to _SECTIONS in {__file__}.'
        )

    def _write_definition(self, definition: griffe.Object, name: str, with_methods: bool) -> str:
        """Add links to the docstring of a class or function, and return the block to render it."""
        targets = {c.definition.name: c.definition for c in self._components}
        targets.pop(definition.name, None)
        text = _NAME_IN_CODE.sub(
            lambda match: _link(targets[match[1]]) if match[1] in targets else match[0],
            _get_docstring(definition),
        )
        if source := _find_argument_source(definition):
            verb = 'also accepts' if '__init__' in definition.members else 'accepts'
            text += f'\n\n`{name}` {verb} the arguments of {_link(source)}.'
        if definition.docstring:
            definition.docstring.value = text
        members = None if with_methods else False
        options: dict = dict(heading=name, toc_label=name, members=members)
        if name == 'VLCTask':  # Its checkpoint methods are defined in an internal base class.
            options['inherited_members'] = with_methods
        return _render(definition.path, **options)

    def _write_components(self, page: str) -> Iterator[str]:
        bases: dict[str, griffe.Class] = {}
        for title, *_ in _SECTIONS[page]:
            yield f'## {title}'
            for component in (c for c in self._components if self._place(c) == (page, title)):
                definition = component.definition
                yield self._write_definition(
                    definition, component.name, definition.path in self._public
                )
                bases |= {base.path: base for base in self._find_internal_bases(definition)}
        if bases:
            yield '## Internal base classes'
            yield 'You cannot name these in a config. The components above accept their arguments.'
            for base in bases.values():
                yield self._write_definition(base, base.name, with_methods=False)

    def _find_internal_bases(self, definition: griffe.Object) -> Iterator[griffe.Class]:
        """Yield the base classes that take a component's arguments and have no other section."""
        while isinstance(source := _find_argument_source(definition), griffe.Class):
            if source.path not in self._registered | self._public:
                yield source
            definition = source

    def _write_api(self) -> Iterator[str]:
        written = set(self._registered)
        sections: dict[str, Iterable[griffe.Object]] = {
            **{f'`{name}`': exports for name, exports in self._exports.items()},
            'Results': [
                member
                for name in _RESULT_MODULES
                for member in self._package[name].members.values()
                if isinstance(member, griffe.Class) and not member.is_private
            ],
        }
        for title, definitions in sections.items():
            yield f'## {title}'
            if elsewhere := [_link(d) for d in definitions if d.path in written]:
                yield f'This package also exports {", ".join(elsewhere)}.'
            for definition in (d for d in definitions if d.path not in written):
                yield self._write_definition(definition, definition.name, with_methods=True)
                written.add(definition.path)
        yield '## Base classes'
        for base in (self._package[name] for name in _PUBLIC_BASE_CLASSES):
            yield self._write_definition(base, base.name, with_methods=True)
            yield f'Import `{base.name}` from `{base.module.path}`.'
        for title, name in _DESCRIBED_PACKAGES.items():
            yield f'## {title}'
            yield _get_docstring(self._package[name])

    def _write_formats(self) -> Iterator[str]:
        by_task: dict[str, list[Component]] = {title: [] for title in _FORMAT_TASKS.values()}
        for component in (c for c in self._components if c.registry == 'FORMATS'):
            tasks = ast.literal_eval(str(component.definition['tasks'].value))
            by_task.setdefault(_FORMAT_TASKS.get(tasks[0], 'Other tasks'), []).append(component)
        for title, components in by_task.items():
            yield f'## {title}'
            for component in components:
                yield f'### `{component.name}`'
                yield _get_docstring(component.definition)
                # The first line of the module's docstring would repeat that of the class.
                yield _get_docstring(component.definition.module).partition('\n')[2]

    def _write_stored_formats(self) -> Iterator[str]:
        for title, names in _STORED_FORMATS.items():
            yield f'## {title}'
            for definition in (self._package[name] for name in names):
                if definition.is_module:
                    yield _get_docstring(definition)
                else:
                    yield _render(definition.path, members=False, separate_signature=False)
