"""jaxir as a model of lm-evaluation-harness, which the `eval` extra installs. It needs no torch."""

from importlib.util import find_spec

from jaxir.errors import JaxirError

if not find_spec("lm_eval"):
    raise JaxirError('this needs lm-evaluation-harness: pip install "jaxir[eval]"')

from jaxir.evaluate.harness.model import JaxirLM

__all__ = ["JaxirLM"]
