"""Puts into a run's checkpoints what a model card needs, and the config does not say."""

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from vlc_mm.checkpoints import metadata, training_record
from vlc_mm.checkpoints.training_record import HUB_KEY, TrainingRecord


class TrainingRecordHook(Hook):
    """Notes the starting weights and the data's size in the message hub, which checkpoints store.

    It runs before the checkpoint hook, which may move the starting weights aside.
    """

    @master_only
    def before_train(self, runner: Runner) -> None:
        """Trace the starting weights, unless a resumed checkpoint has brought them."""
        if not any(key.endswith(metadata.KEY) for key in runner.model.state_dict()):
            return  # Another package's model, whose `pretrained` could mean anything.
        record: TrainingRecord = runner.message_hub.get_info(HUB_KEY) or TrainingRecord(
            format_version=training_record.FORMAT_VERSION,
            starting_weights=training_record.trace_starting_weights(runner.cfg.to_dict()),
        )
        record['training_samples'] = len(runner.train_dataloader.dataset)
        has_validation = runner.val_loop is not None
        record['validation_samples'] = (
            len(runner.val_dataloader.dataset) if has_validation else None
        )
        runner.message_hub.update_info(HUB_KEY, record)
