"""Writes a checkpoint in a form that others can use.

- `weights`: one self-describing `.safetensors` file, or a ViT for MMPretrain (`vlc-mm convert`).
  `model_folder` puts that file beside a `model_card`, whose `summary` is also `vlc-mm info`.
- `onnx_file`: an ONNX file that runs without torch or vlc_mm (`vlc-mm export`). `onnx_graph` traces
  the model, `onnx_box_decoder` adds a grounding model's box search, and `onnx_check` compares the
  result with PyTorch.
"""

from vlc_mm.export.onnx_file import export_onnx

__all__ = ['export_onnx']
