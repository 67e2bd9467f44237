"""ONNX files that run without torch or vlc_mm."""

from vlc_mm.apis.export.writing import export_onnx

__all__ = ['export_onnx']
