"""`opencv-python` needs desktop libraries that many compute nodes lack."""

_DESKTOP_LIBRARIES = ('libGL', 'libgthread', 'libglib', 'libxcb', 'libSM', 'libX')


class HeadlessNodeError(ImportError):
    """OpenCV cannot load on this machine. The message holds the remedy."""


def explain_missing_library(error: ImportError) -> None:
    if isinstance(error, HeadlessNodeError):
        return
    if any(library in str(error) for library in _DESKTOP_LIBRARIES):
        raise HeadlessNodeError(
            f'OpenCV needs a desktop library that this machine lacks ({error}). Switch to the '
            'build that does not: pip uninstall -y opencv-python && '
            'pip install --force-reinstall --no-deps opencv-python-headless'
        ) from error
