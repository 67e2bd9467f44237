"""The metrics that configs name in `val_evaluator` and `test_evaluator`.

To add one, subclass `base.GatheredMetric`, or `submissions.SubmissionMetric` for a benchmark with
a test server. `saved_run`, `verdicts` and `breakdown` compute what `vlc-mm report` shows.
"""

from vlc_mm.evaluation.base import GatheredMetric
from vlc_mm.evaluation.dump import DumpPredictions
from vlc_mm.evaluation.grounding import GroundingMetric
from vlc_mm.evaluation.matching import KiloGramMetric, WinogroundMetric
from vlc_mm.evaluation.nlvr import NLVRMetric
from vlc_mm.evaluation.pretraining import PretrainingMetric
from vlc_mm.evaluation.questions import AOKVQAMetric, VQAMetric
from vlc_mm.evaluation.retrieval import RetrievalMetric
from vlc_mm.lazy import lazy_exports

# Released under this name. `vlc_mm.captioning` imports this package, so the import is lazy.
__getattr__ = lazy_exports(
    __name__, CaptionMetric='captioning.metrics', SelfRetrievalMetric='captioning.metrics'
)
