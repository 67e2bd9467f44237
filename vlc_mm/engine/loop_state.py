"""The state that `UpdateTrainLoop` stores in a checkpoint, beside MMEngine's own."""

from dataclasses import dataclass

from mmengine.logging import MessageHub

from vlc_mm.errors import require_format_version

FORMAT_VERSION = 1
_KEY = 'vlc_mm_loop'


@dataclass
class LoopState:
    """What the loop needs to resume exactly. The field names are stored, so do not rename them.

    Attributes:
        seed: The run's seed. Every random draw follows from it and a sample's position, so no
            generator's state is stored.
        position: Samples taken so far, over all ranks.
        dataset_size: The length of the dataset. A resumed run warns if it has changed.
        global_batch_size: The samples in one update. A resumed run warns if it has changed.
        skipped_images: How often an image could not be read.
        recent_skips: An exponentially decayed count of unreadable images.
        recent_draws: An exponentially decayed count of all attempts to read an image.
        skipped_updates: Updates that were skipped because they were not finite.
        skipped_in_a_row: The number of updates skipped since the last finite update.
        validation_due: The checkpoint was saved before a validation, which may not have finished.
        format_version: The version of this layout.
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
    def load_from(cls, hub: MessageHub) -> 'LoopState | None':
        """Return the state that a resumed checkpoint left in the message hub, if any."""
        if (fields := hub.get_info(_KEY)) is None:
            return None
        require_format_version('The training state', fields['format_version'], FORMAT_VERSION)
        return cls(**fields)

    def attach_to(self, hub: MessageHub) -> None:
        """Share the fields with the message hub, so every later checkpoint has their values."""
        hub.update_info(_KEY, vars(self))
