"""The exceptions for a user's mistake, and small checks that raise them."""

from importlib import import_module
from types import ModuleType

# The exit status of a preempted run. It is EX_TEMPFAIL in sysexits.h, which invites a retry.
REQUEUE_STATUS = 75
_PACKAGE_NAMES = {'sklearn': 'scikit-learn'}


class InputError(ValueError):
    """Bad data, config or checkpoint. The message names the file, the record and the remedy."""


class SavedInterrupt(KeyboardInterrupt):
    """Ctrl-C stopped a run on all its ranks, after the run had saved its progress."""


class UnreadableImageError(InputError):
    """One image cannot be used. Training goes on without it; evaluation stops.

    Attributes:
        path: The image's path.
        reason: What is wrong, worded to follow 'The image PATH'.
    """

    path = reason = ''

    @classmethod
    def of(cls, path: str, reason: str, remedy: str) -> 'UnreadableImageError':
        """Create the error, with the message "The image PATH REASON. REMEDY."."""
        # Not a constructor: a loader's worker rebuilds an error from its message alone.
        error = cls(f'The image {path} {reason}. {remedy}.')
        error.path, error.reason = path, reason
        return error


def require_fraction(name: str, value: float, closed: bool = False) -> float:
    """Return `value`, or raise an `InputError` unless it lies between 0 and 1.

    Args:
        name: The setting's name, for the message.
        value: The setting's value.
        closed: Whether 0 and 1 themselves are allowed.
    """
    if not (0 <= value <= 1 if closed else 0 < value < 1):
        raise InputError(f'{name} is {value}. Give a fraction between 0 and 1.')
    return value


def require_at_least(name: str, value: float, minimum: int) -> None:
    """Raise an `InputError` if the `value` of the setting `name` is below `minimum`."""
    if value < minimum:
        raise InputError(f'{name} is {value}. Give {minimum} or more.')


def require_format_version(
    what: str, version: int, supported: int, remedy: str = 'Upgrade vlc_mm'
) -> None:
    """Raise an `InputError` if a stored format is newer than this vlc_mm can read.

    Args:
        what: The file or record, as the subject of the message.
        version: The format version that it stores.
        supported: The newest version that can be read.
        remedy: The message's last sentence, without its full stop.
    """
    if version > supported:
        raise InputError(
            f'{what} has format version {version}, and this vlc_mm reads up to {supported}. '
            f'{remedy}.'
        )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that only the optional `extra` of this package installs.

    Raises:
        InputError: If the import fails. The message says what to install.
    """
    top = module.partition('.')[0]
    package = _PACKAGE_NAMES.get(top, top)
    try:
        return import_module(module)
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == top
        state = 'is not installed' if absent else f'cannot be imported ({error})'
        raise InputError(
            f"This needs {package}, which {state}. Run pip install '.[{extra}]' in a clone of "
            f'vlc_mm, or pip install {package}.'
        ) from error
