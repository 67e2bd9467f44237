"""Compares the dicts of a config with the classes and functions that will receive them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from importlib import import_module
from typing import Any

from mmengine import registry
from mmengine.hooks import CheckpointHook
from mmengine.registry import Registry
from mmpretrain.datasets.transforms import ApplyToList, AutoAugment, BaseAugTransform, RandAugment
from mmpretrain.models import ClsDataPreprocessor, ImageClassifier, RandomBatchAugment
from mmpretrain.registry import BATCH_AUGMENTS, TRANSFORMS

from vlc_mm.captioning.captioner import SelfRetrievalCaptioner
from vlc_mm.captioning.encoders import VLCFeatures
from vlc_mm.captioning.retrievers import VLCRetriever
from vlc_mm.captioning.reward import Reward
from vlc_mm.engine.optimizer import build_sharded_adamw
from vlc_mm.models import VLCAnswerGeneration, VLCGrounding, VLCTask
from vlc_mm.models.backbones import lora
from vlc_mm.models.backbones.encoder import ARCHITECTURES
from vlc_mm.training.setting_values import describe_wrong_value
from vlc_mm.training.signatures import Arguments, inspect_arguments

# The registries of the components in these arguments. Others share their owner's registry.
REGISTRIES = {
    **dict.fromkeys(['pipeline', 'transforms', 'policies'], registry.TRANSFORMS),
    **dict.fromkeys(['dataset', 'datasets'], registry.DATASETS),
    **dict.fromkeys(['sampler', 'batch_sampler'], registry.DATA_SAMPLERS),
    **dict.fromkeys(['collate_fn', 'worker_init_fn'], registry.FUNCTIONS),
    'init_cfg': registry.WEIGHT_INITIALIZERS,
    'vis_backends': registry.VISBACKENDS,
    'metrics': registry.METRICS,
    'augments': BATCH_AUGMENTS,
}
# What a class builds from an argument that has no `type`. The first entry that fits applies.
_DEFAULT_TYPES: list[tuple[type, str, Any]] = [
    (VLCTask, 'data_preprocessor', 'VLCDataPreprocessor'),
    (VLCGrounding, 'head', 'AffinityGroundingHead'),
    (VLCTask, 'itm_head', 'VLCITMHead'),
    (VLCTask, 'vqa_head', 'VLCVQAHead'),
    (VLCTask, 'nlvr2_head', 'VLCNLVRHead'),
    (VLCTask, 'contrastive_head', 'VLCContrastiveHead'),
    (VLCTask, 'stem_contrastive_head', 'VLCContrastiveHead'),
    (VLCAnswerGeneration, 'decoder', 'VLCAnswerDecoder'),
    (SelfRetrievalCaptioner, 'decoder', 'TopDownDecoder'),
    (SelfRetrievalCaptioner, 'reward', Reward),
    (VLCRetriever, 'model', 'VLCRetrieval'),
    (VLCFeatures, 'model', 'VLCTask'),
    (ImageClassifier, 'data_preprocessor', ClsDataPreprocessor),
    (ImageClassifier, 'train_cfg', RandomBatchAugment),
]
# Keys that MMEngine or the owner takes out of a component's config before it is built.
_BUILDER_KEYS = {
    registry.HOOKS: ['priority'],
    registry.PARAM_SCHEDULERS: ['convert_to_iter_based', 'epoch_length'],
    registry.OPTIM_WRAPPERS: ['constructor', 'paramwise_cfg'],
    registry.TRANSFORMS: ['magnitude_key'],
    registry.VISUALIZERS: ['name'],
}
_SPECIAL_KEYS = ('type', '_scope_', '_delete_')
_SWITCH_WORDS = ('yes', 'no', 'on', 'off', 'true', 'false')
_TYPO_SIMILARITY, _HINT_SIMILARITY = 0.8, 0.6


def _get_package(target: Any) -> str:
    return getattr(target, '__module__', '').partition('.')[0]


def is_ours(target: Any) -> bool:
    """Return whether vlc_mm defines this class or function."""
    return _get_package(target) == 'vlc_mm'


def _is_subclass(target: Any, base: type | tuple[type, ...]) -> bool:
    return isinstance(target, type) and issubclass(target, base)


def _find_closest(name: Any, known: Iterable[str], similarity: float) -> str | None:
    # In a short name, two letters that have changed places leave little similarity.
    anagrams = [other for other in known if sorted(other) == sorted(str(name))]
    return next(iter(anagrams or get_close_matches(str(name), known, 1, similarity)), None)


def is_typo(name: Any, known: Iterable[str]) -> bool:
    """Return whether `name` is probably a misspelling of one of `known`."""
    return _find_closest(name, known, _TYPO_SIMILARITY) is not None


def suggest(name: Any, known: Iterable[str], otherwise: str = 'Remove it.') -> str:
    """Return a sentence that offers the closest of `known`, or `otherwise` if none is close."""
    closest = _find_closest(name, known, _HINT_SIMILARITY)
    return f'Did you mean {closest}?' if closest else otherwise


def accept_keys(names: Iterable[str]) -> Arguments:
    """Describe a dict of which only `names` are read."""
    return Arguments(others='ignored').including(names)


def _inspect_component(target: Any) -> Arguments:
    arguments = inspect_arguments(target)
    # These two keep other keywords, and fail on them later.
    if _is_subclass(target, CheckpointHook) or target is build_sharded_adamw:
        return replace(arguments, others='refused')
    return arguments


@dataclass(frozen=True)
class Problem:
    """A setting that is wrong or, unless `is_certain`, probably wrong."""

    key: str
    message: str
    is_certain: bool


@dataclass(frozen=True)
class Place:
    """A value in a config.

    Attributes:
        value: The value, which is None if the config lacks it.
        key: Its dotted key.
        scope: The registry scope in which its `type` is looked up.
        is_certain: Whether it is known to be built as it stands. Another package's component may
            change the configs of its parts first.
    """

    value: Any
    key: str
    scope: str | None
    is_certain: bool = True

    def __getitem__(self, name: Any) -> 'Place':
        """Return the place of a key in this dict."""
        value = self.value.get(name) if isinstance(self.value, dict) else None
        return self._enter(name, value)

    def _enter(self, name: Any, value: Any) -> 'Place':
        scope = value.get('_scope_') if isinstance(value, dict) else None
        return Place(value, f'{self.key}.{name}'.lstrip('.'), scope or self.scope, self.is_certain)

    @property
    def names(self) -> list:
        """The keys of the settings in this dict."""
        return [name for name in self.value if name not in _SPECIAL_KEYS] if self.is_dict else []

    @property
    def is_dict(self) -> bool:
        """Whether the value is a dict."""
        return isinstance(self.value, dict)

    def list_dicts(self) -> Iterator['Place']:
        """Yield this dict, or the dicts in this list at any depth."""
        if self.is_dict:
            yield self
        elif isinstance(self.value, list | tuple):
            for index, item in enumerate(self.value):
                yield from self._enter(index, item).list_dicts()

    def look_up(self, name: Any, root: Registry) -> Any:
        """Return the class or function that `name` stands for here, or None."""
        if not isinstance(name, str):
            return name if callable(name) else None
        for scope in (self.scope, 'mmpretrain'):  # Our components also look in their own scope.
            with suppress(ImportError):
                import_module(f'{scope}.registry')
            # MMEngine takes an unknown name for a module's, and a pattern is no such name.
            with suppress(RuntimeError, TypeError, ValueError):
                if callable(target := root.children.get(scope, root).get(name)):
                    return target
        return None

    def report(self, message: str, is_certain: bool = True) -> Problem:
        """Return the problem that `message` states, in words that follow this key."""
        return Problem(self.key, f'{self.key} {message}', is_certain and self.is_certain)


def check_keys(
    place: Place, arguments: Arguments, owner: str = '', is_exact: bool = False
) -> Iterator[Problem]:
    """Compare a dict's keys and values with the arguments that `owner` takes."""
    known = [*arguments.parameters, 'type']
    for name in place.names:
        setting = place[name]
        if name in arguments.parameters:
            if remedy := describe_wrong_value(setting.value, arguments.parameters[name], is_exact):
                is_switch = str(setting.value).lower() in _SWITCH_WORDS
                yield setting.report(f'is {setting.value!r}. {remedy}', is_exact or is_switch)
            continue
        # Where a key may be taken by some other code, only a likely typo is worth a word.
        is_unclear = arguments.others == 'unknown' or (
            arguments.others == 'refused' and not place.is_certain
        )
        if not is_unclear or is_typo(name, known):
            # A key that is merely ignored may be left over from a base, and has done no harm.
            is_certain = not is_unclear and (arguments.others == 'refused' or is_typo(name, known))
            fault = f'is not a setting of {owner}' if owner else 'is not a setting'
            yield setting.report(f'{fault}. {suggest(name, known)}', is_certain)


def check_call(place: Place, *functions: Any, also: Iterable[str] = ()) -> Iterator[Problem]:
    """Check a dict that is unpacked into one of `functions`, after the keys `also` are taken."""
    parameters = {}
    for function in functions:
        parameters.update(inspect_arguments(function).parameters)
    return check_keys(place, Arguments(parameters).including(also), is_exact=True)


def _list_registered(root: Registry) -> list[str]:
    children = root.children.values()
    return [*root.module_dict, *(name for child in children for name in _list_registered(child))]


def report_unregistered(place: Place, root: Registry) -> Problem:
    """Return the problem of a name that `root` lacks."""
    remedy = suggest(place.value, _list_registered(root), 'Add its module to custom_imports.')
    return place.report(f'is {place.value!r}, which is not registered. {remedy}')


def check_component(place: Place, root: Registry, default: Any = None) -> Iterator[Problem]:
    """Check the configs at `place`, each of which `root` builds, and all their parts."""
    for part in place.list_dicts():
        name = part.value.get('type', default)
        if name is None:
            if typo := next((key for key in part.names if is_typo(key, ['type'])), None):
                yield part[typo].report('is not a setting. Did you mean type?')
            elif part.is_certain:
                yield part.report('has no type. Check its name, or add the type.')
        elif (target := part.look_up(name, root)) is not None:
            arguments = _inspect_component(target).including(_BUILDER_KEYS.get(root, ()))
            is_exact = _get_package(target) in ('vlc_mm', 'mmengine', 'torch')
            yield from check_keys(part, arguments, getattr(name, '__name__', name), is_exact)
            if hasattr(target, 'find_unused'):  # A data set inherits arguments that it ignores.
                for key, remedy in target.find_unused(part.value).items():
                    yield part[key].report(f'is not used by {target.__name__}. {remedy}.')
            for key in filter(arguments.parameters.__contains__, part.names):
                yield from check_argument(part[key], key, target, root)
        elif part.is_certain:
            yield report_unregistered(part['type'], root)


def check_argument(place: Place, name: str, owner: Any, root: Registry) -> Iterator[Problem]:
    """Check the configs inside the argument `name` of the component `owner`."""
    if name == 'backbone' and place.is_dict and _is_subclass(owner, VLCTask):
        place = replace(place, value=lora.unwrap_lora_model(place.value))
    fitting = (row for row in _DEFAULT_TYPES if _is_subclass(owner, row[0]) and row[1] == name)
    if default := next((row[2] for row in fitting), None):
        yield from check_component(place, root, default)
    elif name == 'arch' and is_ours(owner):
        yield from check_keys(place, Arguments().including(ARCHITECTURES['base']))
    elif name == 'lora' and is_ours(owner):
        yield from check_keys(place, Arguments().including(lora.DEFAULTS))
    elif name == 'hparams' and any(_is_subclass(owner, c) for c in (AutoAugment, RandAugment)):
        policies = [t for t in TRANSFORMS.module_dict.values() if _is_subclass(t, BaseAugTransform)]
        names = {name for policy in policies for name in inspect_arguments(policy).parameters}
        yield from check_keys(place, accept_keys(names))
    elif root is registry.MODELS:
        # The configs of layers, such as `norm_cfg`, have builders with keys of their own.
        if name == 'init_cfg' or not name.endswith('_cfg'):
            is_known = is_ours(owner) or owner is ImageClassifier or name == 'backbone'
            is_component = name in ('init_cfg', 'backbone') or place['type'].value is not None
            place = replace(place, is_certain=place.is_certain and is_known and is_component)
            yield from check_component(place, REGISTRIES.get(name, root))
        elif name.endswith('norm_cfg'):
            yield from _check_layer(place)
    elif name in REGISTRIES:
        # Other wrappers, such as `Albumentations`, take the names of another library's transforms.
        is_known = name != 'transforms' or is_ours(owner) or owner is ApplyToList
        place = replace(place, is_certain=place.is_certain and is_known)
        yield from check_component(place, REGISTRIES[name])


def _check_layer(place: Place) -> Iterator[Problem]:
    layer = place.look_up(place['type'].value, registry.MODELS)
    arguments = inspect_arguments(layer) if layer else Arguments(others='unknown')
    return check_keys(replace(place, is_certain=False), arguments.including(['requires_grad']))
