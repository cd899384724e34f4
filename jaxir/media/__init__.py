"""Embeddings, speech and images. Nothing here is imported until a task needs it, since Flax is slow to."""
