"""Shoal: an inference cluster for GGUF models."""
