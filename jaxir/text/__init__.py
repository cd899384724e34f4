"""Text to token ids and back: tokenizers, the streaming detokenizer and chat templates."""

from jaxir.text.chat import ChatTemplate
from jaxir.text.stream import TextStream
from jaxir.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "TextStream", "Tokenizer"]
