"""What the loop keeps in a checkpoint, beside what MMEngine does."""

from dataclasses import dataclass

from mmengine.logging import MessageHub

from vlc_mm.errors import InputError

FORMAT_VERSION = 1
_KEY = 'vlc_mm_loop'


@dataclass
class LoopState:
    """Every random choice follows from `seed` and a position, so no generator is stored.

    Attributes:
        position: Samples taken so far, over all ranks.
        skipped_images: Draws that met an unreadable image.
        recent_skips, recent_draws: The same and all draws, as sums that fade.
        validation_due: The checkpoint was saved before a validation, which may not have finished.
    """

    seed: int
    position: int
    dataset_size: int
    global_batch_size: int
    skipped_images: int = 0
    recent_skips: float = 0.0
    recent_draws: float = 0.0
    skipped_updates: int = 0
    skipped_in_a_row: int = 0
    validation_due: bool = False
    format_version: int = FORMAT_VERSION

    @classmethod
    def stored_in(cls, hub: MessageHub) -> 'LoopState | None':
        if (fields := hub.get_info(_KEY)) is None:
            return None
        if fields['format_version'] > FORMAT_VERSION:
            raise InputError(
                f'The training state has format version {fields["format_version"]}, and this '
                f'vlc_mm reads up to {FORMAT_VERSION}. Upgrade vlc_mm.'
            )
        return cls(**fields)

    def keep_in(self, hub: MessageHub) -> None:
        """From now on, checkpoints hold this object's current fields."""
        hub.update_info(_KEY, vars(self))
