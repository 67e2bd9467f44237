"""Runs training and evaluation: loops, hooks, optimizers, schedules and the launcher."""

from vlc_mm.engine.answer_list_hook import AnswerListHook
from vlc_mm.engine.checkpoint_hook import SafeCheckpointHook
from vlc_mm.engine.loop import UpdateTrainLoop
from vlc_mm.engine.mixed_precision import MixedPrecisionOptimWrapper
from vlc_mm.engine.optimizer import FusedAdamW
from vlc_mm.engine.progress import ProgressBarHook
from vlc_mm.engine.retrieval_loop import RetrievalLoop
from vlc_mm.engine.schedule import WarmupCosineLR, WarmupLinearLR
from vlc_mm.engine.stem_cache_hook import StemCacheHook
from vlc_mm.engine.throughput import ThroughputHook
from vlc_mm.lazy import lazy_exports

# Released under this name. `vlc_mm.captioning` imports this package, so the import is lazy.
__getattr__ = lazy_exports(__name__, CaptioningHook='captioning.hook')
