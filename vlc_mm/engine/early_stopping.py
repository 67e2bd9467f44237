"""Carries the state of MMEngine's `EarlyStoppingHook` over a resume."""

from mmengine.hooks import EarlyStoppingHook, Hook
from mmengine.runner import Runner

from vlc_mm.errors import require_format_version

FORMAT_VERSION = 1
_KEY = 'vlc_mm_early_stopping'


def _list_stoppers(runner: Runner) -> list[EarlyStoppingHook]:
    return [hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook)]


class EarlyStoppingStateHook(Hook):
    """Keeps the monitored scores in the message hub, and replays them when a run resumes.

    MMEngine's hook saves nothing, so each resume would renew its patience, and a run that has
    stopped would go on. A replay also lets a resumed run have another `patience`.
    """

    def before_train(self, runner: Runner) -> None:
        """Show the stopping hooks the scores so far."""
        state = runner.message_hub.get_info(_KEY)
        if state is None:
            return
        require_format_version('The early stopping state', state['format_version'], FORMAT_VERSION)
        for hook in _list_stoppers(runner):
            for scores in state['scores'].values():
                if hook.monitor in scores and not runner.train_loop.stop_training:
                    hook.after_val_epoch(runner, scores)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        """Note the scores, before the checkpoint hook saves a new best checkpoint."""
        monitored = {hook.monitor for hook in _list_stoppers(runner)} & set(metrics or ())
        if metrics and monitored:
            state = runner.message_hub.get_info(
                _KEY, dict(format_version=FORMAT_VERSION, scores={})
            )
            state['scores'][runner.iter] = {
                name: float(metrics[name]) for name in sorted(monitored)
            }
            runner.message_hub.update_info(_KEY, state)
