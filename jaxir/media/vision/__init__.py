"""Turns images into embeddings for a language model, as SmolVLM and Idefics3 do."""
