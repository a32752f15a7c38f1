"""Quantised models, beside llama.cpp and onnxruntime."""
