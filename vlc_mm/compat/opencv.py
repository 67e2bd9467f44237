"""Names the remedy when `opencv-python` fails to import for lack of desktop libraries."""

_DESKTOP_LIBRARIES = ('libGL', 'libgthread', 'libglib', 'libxcb', 'libSM', 'libX')


class HeadlessNodeError(ImportError):
    """OpenCV cannot load on this machine. The message holds the remedy."""


def explain_missing_library(error: ImportError) -> None:
    """Raise `HeadlessNodeError` if `error`, from importing cv2, names a desktop library."""
    lacks_library = any(library in str(error) for library in _DESKTOP_LIBRARIES)
    if lacks_library and not isinstance(error, HeadlessNodeError):
        raise HeadlessNodeError(
            f'OpenCV needs a desktop library that this machine lacks ({error}). Switch to the '
            'build that does not: pip uninstall -y opencv-python && '
            'pip install --force-reinstall --no-deps opencv-python-headless'
        ) from error
