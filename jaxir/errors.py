"""The error that bad input raises, and the warning that reports what jaxir worked around."""


class JaxirError(Exception):
    """Input that jaxir cannot use: a file, document, prompt or setting. The message names the cause."""


class ContextError(JaxirError):
    """A sequence is longer than the context."""


class NonFiniteError(JaxirError):
    """A model computed NaN or infinity."""


class SchemaError(JaxirError):
    """A schema that cannot be enforced. The message names the keyword and where it is."""


class JaxirWarning(UserWarning):
    """Something that the user should know, which does not stop the work."""
