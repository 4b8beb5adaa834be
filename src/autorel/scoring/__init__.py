"""Text to grade probabilities: the CPU engine, the GPU engine and prompted models."""
