"""The graph document on the host: its syntax, its refusal rules and its digest. No JAX.

Section and rule numbers are those of the keramos IR specification, revision 1.6.
"""

from jaxir.ir.canonical import canonical, digest
from jaxir.ir.container import check_container, check_embedded, check_sidecar
from jaxir.ir.errors import RuleError
from jaxir.ir.expr import Call, Chain, Expression, Index, Input, Number, Read, Subscript, Sum, parse_expr
from jaxir.ir.extensions import refuse_extensions
from jaxir.ir.graph import Document, Frozen, Node, PerLayer, Slot
from jaxir.ir.nodes import parse_node
from jaxir.ir.parse import parse_document
from jaxir.ir.recurrence import Assignment, Declaration, Recurrence, parse_recurrence
from jaxir.ir.state import state_shapes
from jaxir.ir.tensors import check_tensors

__all__ = [
    "Assignment",
    "Call",
    "Chain",
    "Declaration",
    "Document",
    "Expression",
    "Frozen",
    "Index",
    "Input",
    "Node",
    "Number",
    "PerLayer",
    "Read",
    "Recurrence",
    "RuleError",
    "Slot",
    "Subscript",
    "Sum",
    "canonical",
    "check_container",
    "check_embedded",
    "check_sidecar",
    "check_tensors",
    "digest",
    "parse_document",
    "parse_expr",
    "parse_node",
    "parse_recurrence",
    "refuse_extensions",
    "state_shapes",
]
