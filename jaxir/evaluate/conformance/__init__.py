"""The adapter through which the IR's conformance suite drives jaxir (section 11.3 of its specification)."""

from jaxir.evaluate.conformance.protocol import serve

__all__ = ["serve"]
