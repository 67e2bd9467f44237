"""MMEngine formats the whole config anew for every checkpoint, which takes up to seconds."""

from typing import Any

from mmengine.config import config


def apply() -> bool:
    if (format_code := getattr(config, 'FormatCode', None)) is None:
        return False
    last: dict[str, Any] = {}

    def format_once(text: str, **options: Any) -> Any:
        if (key := f'{options}{text}') not in last:
            last.clear()
            last[key] = format_code(text, **options)
        return last[key]

    config.FormatCode = format_once
    return True
