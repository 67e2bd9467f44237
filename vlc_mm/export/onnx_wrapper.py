"""The module that is traced: a task's `forward_onnx`, behind its pixel normalisation."""

from typing import Any

from torch import Tensor, nn

INPUTS = ('images', 'input_ids', 'attention_mask')


class OnnxWrapper(nn.Module):
    """Gives a `VLCTask` the inputs of an exported file."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """Compute the task's outputs by name.

        Args:
            images: `(B, H, W, 3)` uint8 RGB.
            ids: `(B, T)` token ids.
            mask: `(B, T)` integers, 0 on padding.
        """
        preprocessor = self.model.data_preprocessor
        pixels = images.float().permute(0, 3, 1, 2)
        if not preprocessor.to_rgb:  # Then the model was trained on BGR.
            pixels = pixels.flip(1)
        backbone = self.model.backbone
        image = backbone.image_stem((pixels - preprocessor.mean) / preprocessor.std)
        return self.model.forward_onnx(image, backbone.text_stem(ids, mask != 0))
