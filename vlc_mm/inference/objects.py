"""Choose which of a grounding model's candidate boxes count as found."""

import warnings
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from vlc_mm.errors import InputError, require_at_least, require_fraction


class AbsenceNotice:
    """Says once that the checkpoint `source` cannot tell whether an object is there."""

    def __init__(self, source: str) -> None:
        self.message = (
            f'The model in {source} was not trained to detect absent objects, so it returns a box '
            'even if the object is not there. To change that, add phrases with no box to its '
            'training data.'
        )
        self._is_given = False

    def warn(self) -> None:
        """Warn the first time. Python's own filter forgets whenever a library changes it."""
        if not self._is_given:
            self._is_given = True
            warnings.warn(self.message, stacklevel=1)


@dataclass(frozen=True)
class BoxFilter:
    """The user's limits on the boxes of one result.

    Attributes:
        min_score: The least score of a box, or None for the model's own threshold.
        max_boxes: How many of the best boxes to keep, or None for all.
    """

    min_score: float | None = None
    max_boxes: int | None = None

    def __post_init__(self) -> None:
        if self.min_score is not None:
            if not isinstance(self.min_score, Real):
                raise InputError(f'min_score is {self.min_score!r}. Give a number from 0 to 1.')
            require_fraction('min_score', self.min_score, closed=True)
        if self.max_boxes is not None:
            if not isinstance(self.max_boxes, Integral):
                raise InputError(f'max_boxes is {self.max_boxes!r}. Give a whole number.')
            require_at_least('max_boxes', self.max_boxes, 1)

    @property
    def is_set(self) -> bool:
        """Whether the user gave either limit."""
        return self.min_score is not None or self.max_boxes is not None

    def apply(self, model: Any, outputs: dict[str, Any]) -> dict[str, Any]:
        """Return a task's `outputs` with only the `boxes` and `scores` that are within the limits.

        Args:
            model: The model that predicted them.
            outputs: With all candidates, best first, and the `min_score` of the model. Those of a
                model that predicts one box have none of the three, and are returned as they are.
        """
        if 'min_score' not in outputs:
            if self.is_set:
                raise InputError(
                    f'A {type(model).__name__} gives no boxes to choose from. Leave out min_score '
                    'and max_boxes.'
                )
            return outputs
        min_score = outputs['min_score'] if self.min_score is None else float(self.min_score)
        count = sum(score >= min_score for score in outputs['scores'])
        if self.min_score is None and getattr(model, 'min_score', min_score) is None:
            count = max(count, 1)  # `max_boxes` alone must not take such a model's one box away.
        count = min(count, self.max_boxes or count)
        kept = {name: outputs[name][:count] for name in ('boxes', 'scores')}
        return outputs | kept | {'min_score': min_score}
