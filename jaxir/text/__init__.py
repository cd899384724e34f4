"""Text to token ids and back: tokenizers, the streaming detokenizer and chat templates."""

from jaxir.text.chat import ChatTemplate
from jaxir.text.conversation import render_chat
from jaxir.text.record import Record
from jaxir.text.replies import parse_reply
from jaxir.text.state_tokens import StateTokens
from jaxir.text.stream import TextStream
from jaxir.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Record", "StateTokens", "TextStream", "Tokenizer", "parse_reply", "render_chat"]
