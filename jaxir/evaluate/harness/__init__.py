"""jaxir as a model of lm-evaluation-harness, which the `eval` extra installs. It needs no torch."""

from jaxir.extras import from_extra

from_extra("lm_eval", "eval")

from jaxir.evaluate.harness.model import JaxirLM  # noqa: E402

__all__ = ["JaxirLM"]
