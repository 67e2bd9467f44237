"""Inference: answering one grounding query, and scoring a retrieval gallery.

Every model has random weights.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmpretrain.structures import DataSample

from speed_cases import reference_model
from speed_cases.inputs import CAPTION_LENGTHS, EXPRESSION_LENGTHS, Setup, make_texts
from speed_cases.measuring import Candidate
from vlc_mm.apis import export_onnx
from vlc_mm.engine.pair_scoring import PairScorer
from vlc_mm.inference.precision import autocast_to, set_precision
from vlc_mm.models.backbones.encoder import ARCHITECTURES

LATE_FUSION_DEPTH = 3
_IMAGE_SHAPE = (480, 640)
_QUERIES = 16


def _make_candidate(setup: Setup, model: Any, compute: Any) -> Candidate:
    def run(number: int) -> Any:
        with torch.no_grad(), setup.autocast():
            return compute(number % _QUERIES)

    model.eval()
    return Candidate(run, run, held_tensors=lambda: model.state_dict().values())


def _make_phrase_ids(setup: Setup) -> list[torch.Tensor]:
    lengths = (len(text.split()) for text in make_texts(EXPRESSION_LENGTHS, _QUERIES, 0))
    return [torch.tensor([[101, *[2000] * n, 102]], device=setup.device) for n in lengths]


def _take(values: list, number: int, count: int) -> list:
    """Return the `count` values of round `number`, starting again when they run out."""
    return [values[(number * count + offset) % len(values)] for offset in range(count)]


def _make_grounding(setup: Setup, model: Any, num_phrases: int = 1) -> Callable[[int], list]:
    """Return our whole query: from uint8 pixels and phrases to boxes and masks in the image."""
    images = setup.make_images(1, 0).expand(num_phrases, -1, -1, -1)
    phrases = make_texts(EXPRESSION_LENGTHS, _QUERIES, 0)

    def ground(number: int) -> list:
        texts = _take(phrases, number, num_phrases)
        samples = [DataSample(metainfo={'ori_shape': _IMAGE_SHAPE}, text=text) for text in texts]
        results = model.test_step({'inputs': images, 'data_samples': samples})
        return [result.pred_bboxes.tolist() for result in results]

    return ground


def _build_grounding_model(setup: Setup, fusion_depth: int | None = None) -> Any:
    options = {'model.backbone.fusion_depth': fusion_depth}
    return setup.build_model(setup.load_config('vlc_base_grounding_refcoco', **options))


def make_our_query(
    setup: Setup, num_phrases: int = 1, fusion_depth: int | None = None
) -> Candidate:
    """Ground some phrases in one image. Like the baselines, it autocasts float32 weights."""
    model = _build_grounding_model(setup, fusion_depth)
    return _make_candidate(setup, model, _make_grounding(setup, model, num_phrases))


def make_our_query_at(setup: Setup, precision: str) -> Candidate:
    """Ground one phrase as `vlc-mm ground --precision` does, with converted weights."""
    model = _build_grounding_model(setup)
    set_precision(model, precision, setup.device)
    ground = _make_grounding(setup, model.eval())

    def run(number: int) -> list:
        with torch.no_grad(), autocast_to(precision, setup.device):
            return ground(number)

    return Candidate(run, held_tensors=lambda: model.state_dict().values())


def make_our_onnx_query(setup: Setup) -> Candidate:
    """Ground one phrase with the exported model in ONNX Runtime, on the CPU. It gives no mask."""
    import onnxruntime

    checkpoint, file = setup.folder / 'grounding.pth', setup.folder / 'grounding.onnx'
    torch.save({'state_dict': _build_grounding_model(setup).state_dict()}, checkpoint)
    export_onnx(checkpoint, file, image_size=setup.image_size)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise take time from the next candidate.
    options.add_session_config_entry('session.intra_op.allow_spinning', '0')
    session = onnxruntime.InferenceSession(file, options)
    image = setup.make_images(1, 0).permute(0, 2, 3, 1).contiguous().numpy()
    phrases = [ids.cpu().numpy() for ids in _make_phrase_ids(setup)]

    def ground(number: int) -> list:
        ids = phrases[number % _QUERIES]
        inputs = dict(images=image, input_ids=ids, attention_mask=np.ones_like(ids))
        return session.run(['box'], inputs)

    return Candidate(ground)


def make_vilt_query(setup: Setup, num_phrases: int = 1) -> Candidate:
    """Run ViLT's encoder once for each phrase, on inputs that are already preprocessed."""
    from transformers import ViltConfig, ViltModel

    sizes = ARCHITECTURES[setup.arch]
    config = ViltConfig(
        image_size=setup.image_size,
        patch_size=16,
        hidden_size=sizes['width'],
        num_hidden_layers=sizes['depth'],
        num_attention_heads=sizes['heads'],
        intermediate_size=sizes['mlp_width'],
    )
    model, ids = ViltModel(config).to(setup.device), _make_phrase_ids(setup)
    image = torch.randn(1, 3, setup.image_size, setup.image_size, device=setup.device)

    def encode(number: int) -> list:
        phrases = _take(ids, number, num_phrases)
        return [model(input_ids=phrase, pixel_values=image).pooler_output for phrase in phrases]

    return _make_candidate(setup, model, encode)


def make_dino_query(setup: Setup) -> Candidate:
    """Run MM-Grounding-DINO-T at 800 x 1066, the size to which it resizes a 480 x 640 image."""
    from transformers import MMGroundingDinoConfig, MMGroundingDinoForObjectDetection

    model = MMGroundingDinoForObjectDetection(MMGroundingDinoConfig()).to(setup.device)
    image, ids = torch.randn(1, 3, 800, 1066, device=setup.device), _make_phrase_ids(setup)
    return _make_candidate(setup, model, lambda n: model(input_ids=ids[n], pixel_values=image))


def make_late_gallery_candidate(setup: Setup, num_captions: int) -> Candidate:
    """Score one image against all the captions, with late fusion.

    As in a test, the captions' stem runs only for the first image, and so is not timed.
    """
    options = {'model.backbone.fusion_depth': LATE_FUSION_DEPTH}
    model = setup.build_model(setup.load_config('vlc_base_retrieval_coco', **options)).eval()
    scorer = PairScorer(model, make_texts(CAPTION_LENGTHS, num_captions, 0), setup.batch)
    batch = {'inputs': setup.make_images(1, 0)}
    return _make_candidate(setup, model, lambda _: scorer.row(0, batch))


def make_gallery_candidates(setup: Setup, num_captions: int) -> tuple[Candidate, Candidate]:
    """Return the baseline and ours, each of which scores one image against all the captions.

    Their scores are first checked to agree.
    """
    config = setup.load_config('vlc_base_retrieval_coco')
    model, batch = setup.build_model(config).eval(), {'inputs': setup.make_images(1, 0)}
    scorer = PairScorer(model, make_texts(CAPTION_LENGTHS, num_captions, 0), setup.batch)
    ids, mask = (
        reference_model.pad_text(v).to(setup.device)
        for v in (scorer.tokens.ids, scorer.tokens.mask)
    )

    def score_with_baseline(number: int) -> torch.Tensor:
        image = model.data_preprocessor(batch)['images']
        scores = []
        for batch_ids, batch_mask in zip(
            ids.split(setup.batch), mask.split(setup.batch), strict=True
        ):
            text, _ = reference_model.encode(
                model.backbone, image.expand(len(batch_ids), -1, -1, -1), batch_ids, batch_mask
            )
            scores.append(model.itm_head.classifier(text[:, 0])[:, 1])
        return torch.cat(scores).float().cpu()

    with torch.no_grad():  # In float32, since bf16's rounding could hide a fault.
        torch.testing.assert_close(scorer.row(0, batch), score_with_baseline(0), rtol=0, atol=1e-4)
    ours = _make_candidate(setup, model, lambda _: scorer.row(0, batch))
    return _make_candidate(setup, model, score_with_baseline), ours
