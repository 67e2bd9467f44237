"""The one exception for a user's mistake."""


class InputError(ValueError):
    """Bad data, config or checkpoint. The message names the file, the record and the remedy."""


def require_fraction(name: str, value: float, closed: bool = False) -> float:
    """Return `value` if it lies between 0 and 1, which themselves pass only if `closed`."""
    if not (0 <= value <= 1 if closed else 0 < value < 1):
        raise InputError(f'{name} is {value}. Give a fraction between 0 and 1.')
    return value
