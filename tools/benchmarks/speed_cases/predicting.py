"""Inference: answering one grounding query, and scoring a retrieval gallery.

Every model has random weights.
"""

from typing import Any

import torch
from mmpretrain.structures import DataSample

from speed_cases import reference_model
from speed_cases.inputs import CAPTION_LENGTHS, EXPRESSION_LENGTHS, Setup, make_texts
from speed_cases.measuring import Candidate
from vlc_mm.engine.pair_scoring import PairScorer
from vlc_mm.models.backbones.encoder import ARCHITECTURES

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


def make_our_query(setup: Setup) -> Candidate:
    """Run our whole query: from uint8 pixels and a phrase to a box and a mask in the image."""
    model = setup.build_model(setup.load_config('vlc_base_grounding_refcoco'))
    image, phrases = setup.make_images(1, 0), make_texts(EXPRESSION_LENGTHS, _QUERIES, 0)

    def ground(number: int) -> list[float]:
        sample = DataSample(metainfo={'ori_shape': _IMAGE_SHAPE}, text=phrases[number])
        return model.test_step({'inputs': image, 'data_samples': [sample]})[0].pred_bboxes.tolist()

    return _make_candidate(setup, model, ground)


def make_vilt_query(setup: Setup) -> Candidate:
    """Run ViLT's encoder alone, on inputs that are already preprocessed and on the device."""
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
    return _make_candidate(setup, model, lambda n: model(input_ids=ids[n], pixel_values=image))


def make_dino_query(setup: Setup) -> Candidate:
    """Run MM-Grounding-DINO-T at 800 x 1066, the size to which it resizes a 480 x 640 image."""
    from transformers import MMGroundingDinoConfig, MMGroundingDinoForObjectDetection

    model = MMGroundingDinoForObjectDetection(MMGroundingDinoConfig()).to(setup.device)
    image, ids = torch.randn(1, 3, 800, 1066, device=setup.device), _make_phrase_ids(setup)
    return _make_candidate(setup, model, lambda n: model(input_ids=ids[n], pixel_values=image))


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
