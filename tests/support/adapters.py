"""Adapters that change something, and the weights that they stand for."""

import jax
import numpy as np

import jaxir
from jaxir.trace.adapter import adaptable


def random_adapter(model, seed=0, rank=3, targets="*", size=0.1):
    shapes = jax.eval_shape(
        lambda: jaxir.init_adapter(model, jax.random.key(0), rank, targets, alpha=2 * rank)
    )
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda a: np.float32(rng.normal(size=a.shape) * (size / a.shape[-1] ** 0.5) ** 0.5), shapes
    )


def merged(weights, model, adapter):
    """In float64, by tensor name."""
    result, tied = (
        dict(weights),
        {n["weight"]: n.attributes.get("tied_to") for n in model.plan.document.head if "weight" in n.tensors},
    )
    for key, term in adapter.items():
        changes = term.scale * np.einsum("mcko,mcki->mcoi", np.float64(term.b), np.float64(term.a))
        for name, change in zip(adaptable(model.plan)[key].tensors, changes, strict=True):
            base = weights[name if name in weights else tied[name]]
            result[name] = base + change.reshape(base.shape)
    return result
