"""Measurements of a loaded model: perplexity, speed, and conformance to the IR."""
