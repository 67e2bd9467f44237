"""ONNX files that run without torch or vlc_mm."""

from vlc_mm.export.onnx_file import export_onnx

__all__ = ['export_onnx']
