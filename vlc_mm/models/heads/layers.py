"""Small pieces of BERT that several heads use."""

from torch import nn

from vlc_mm.models.backbones.embeddings import BERT_NORM_EPS


def init_linear(layer: nn.Linear, bias: float = 0.0) -> nn.Linear:
    """Initialize `layer` as BERT does, but with this constant `bias`, and return it."""
    nn.init.normal_(layer.weight, std=0.02)
    nn.init.constant_(layer.bias, bias)
    return layer


def build_mlm_transform(width: int) -> nn.Module:
    """Build the dense layer, GELU and LayerNorm that precede BERT's vocabulary logits."""
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, eps=BERT_NORM_EPS))
