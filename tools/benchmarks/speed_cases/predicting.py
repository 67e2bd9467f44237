"""A grounding query, and scoring a gallery. Every model has random weights."""

from typing import Any

import torch
from mmpretrain.structures import DataSample

from speed_cases import plain
from speed_cases.inputs import CAPTIONS, EXPRESSIONS, Setup, texts
from speed_cases.measuring import Side
from vlc_mm.engine.pair_scoring import PairScorer
from vlc_mm.models.backbones.encoder import ARCHITECTURES

PHOTO = (480, 640)
_QUERIES = 16


def _predicting(setup: Setup, model: Any, compute: Any) -> Side:
    def run(number: int) -> Any:
        with torch.no_grad(), setup.autocast():
            return compute(number % _QUERIES)

    model.eval()
    return Side(run, run, held=lambda: model.state_dict().values())


def _phrase_ids(setup: Setup) -> list[torch.Tensor]:
    lengths = (len(text.split()) for text in texts(EXPRESSIONS, _QUERIES, 0))
    return [torch.tensor([[101, *[2000] * n, 102]], device=setup.device) for n in lengths]


def our_query(setup: Setup) -> Side:
    """From bytes and a phrase to a box and a mask in the photo's pixels."""
    model = setup.model(setup.config('vlc_base_grounding_refcoco'))
    image, phrases = setup.pixels(1, 0), texts(EXPRESSIONS, _QUERIES, 0)

    def ground(number: int) -> list[float]:
        sample = DataSample(metainfo={'ori_shape': PHOTO}, text=phrases[number])
        return model.test_step({'inputs': image, 'data_samples': [sample]})[0].pred_bboxes.tolist()

    return _predicting(setup, model, ground)


def vilt_query(setup: Setup) -> Side:
    """Its encoder alone, on inputs that are already prepared and on the device."""
    from transformers import ViltConfig, ViltModel

    sizes = ARCHITECTURES[setup.arch]
    config = ViltConfig(
        image_size=setup.side,
        patch_size=16,
        hidden_size=sizes['width'],
        num_hidden_layers=sizes['depth'],
        num_attention_heads=sizes['heads'],
        intermediate_size=sizes['mlp_width'],
    )
    model, ids = ViltModel(config).to(setup.device), _phrase_ids(setup)
    image = torch.randn(1, 3, setup.side, setup.side, device=setup.device)
    return _predicting(setup, model, lambda n: model(input_ids=ids[n], pixel_values=image))


def dino_query(setup: Setup) -> Side:
    """MM-Grounding-DINO-T, at the 800 x 1066 to which it resizes a photo of 480 x 640."""
    from transformers import MMGroundingDinoConfig, MMGroundingDinoForObjectDetection

    model = MMGroundingDinoForObjectDetection(MMGroundingDinoConfig()).to(setup.device)
    image, ids = torch.randn(1, 3, 800, 1066, device=setup.device), _phrase_ids(setup)
    return _predicting(setup, model, lambda n: model(input_ids=ids[n], pixel_values=image))


def gallery(setup: Setup, captions: int) -> tuple[Side, Side]:
    """The baseline and ours, each scoring one image against all captions."""
    config = setup.config('vlc_base_retrieval_coco')
    model, batch = setup.model(config).eval(), {'inputs': setup.pixels(1, 0)}
    scorer = PairScorer(model, texts(CAPTIONS, captions, 0), setup.batch)
    ids, mask = (plain.padded(v).to(setup.device) for v in (scorer.tokens.ids, scorer.tokens.mask))

    def padded_passes(number: int) -> torch.Tensor:
        image, scores = model.data_preprocessor(batch)['images'], list[torch.Tensor]()
        for part, real in zip(ids.split(setup.batch), mask.split(setup.batch), strict=True):
            text, _ = plain.encode(model.backbone, image.expand(len(part), -1, -1, -1), part, real)
            scores.append(model.itm_head.classifier(text[:, 0])[:, 1])
        return torch.cat(scores).float().cpu()

    with torch.no_grad():  # In float32, since bf16's rounding could hide a fault.
        torch.testing.assert_close(scorer.row(0, batch), padded_passes(0), rtol=0, atol=1e-4)
    own = _predicting(setup, model, lambda _: scorer.row(0, batch))
    return _predicting(setup, model, padded_passes), own
