"""ONNX files for deployment."""
