"""Pretrained models: loading them, encoding pairs for them, and writing them as ONNX graphs."""
