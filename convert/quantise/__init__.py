"""Turns matrices of floats into ggml's blocks, and chooses the type of each."""
