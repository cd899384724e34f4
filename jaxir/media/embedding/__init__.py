"""Text to vectors, by an encoder of BERT's kind or by a language model."""
