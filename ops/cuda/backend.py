"""The CUDA back end's ops. Norms are left to XLA, which fuses them with their neighbours."""

from dataclasses import replace

from jax.sharding import Mesh

from jaxir.ops.backend import Backend, Kernels
from jaxir.ops.cuda import attention, folds, linear, steering
from jaxir.ops.packed import Planar

CUDA = Backend(
    "cuda",
    Planar,
    Kernels(
        linear=linear.linear,
        transposed=linear.transposed,
        rope=attention.rope,
        attention=attention.attention,
        convolution=folds.convolution,
        delta_rule=folds.delta_rule,
        mask=steering.mask,
        advance=steering.advance,
        cut=steering.cut,
        top_ids=steering.top_ids,
    ),
    branches=False,
    activations="bf16",
)


def on_mesh(mesh: Mesh | None) -> Backend:
    """XLA turns the heads where they lie, which the kernel for RoPE would gather."""
    return replace(CUDA, mesh=mesh, kernels=CUDA.kernels._replace(rope=None)) if mesh else CUDA
