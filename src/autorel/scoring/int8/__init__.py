"""Quantising an ONNX graph's matrix products to int8."""
