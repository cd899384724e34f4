"""The error that bad input raises, and the warning that reports what jaxir worked around."""


class JaxirError(Exception):
    """Input that jaxir cannot use: a file, document, prompt or setting. The message names the cause."""


class ContextError(JaxirError):
    """A sequence is longer than the context."""


class JaxirWarning(UserWarning):
    """Something that the user should know, which does not stop the work."""
