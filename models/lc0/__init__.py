"""Leela Chess Zero's transformer networks in PyTorch, as an expert encoder."""
