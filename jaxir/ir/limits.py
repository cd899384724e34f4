"""Bounds on a document, far above any real model's, that keep every check quick. See docs/refusals.md."""

from jaxir.errors import JaxirError

MAX_SIZE = 1_048_576  # bytes of a file, or characters of a text
MAX_NESTING = 64
MAX_NAME = 256
MAX_INTEGER = 2**31 - 1
MAX_LAYERS = 1_024
MAX_NODES = 1_024  # in one section
MAX_UNROLLED = 1_000_000  # block.repeat times the names and numbers in the block's nodes
MAX_EXPRESSION = 16_384  # characters
MAX_EXPRESSION_DEPTH = 200  # in grammar rules, as section 5.19 counts them
MAX_INDICES = 16  # in scope at once in a recurrence, or in one declaration


def check_limit(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise JaxirError(f"{what} is {amount:,}, which is past the limit of {limit:,}")
