"""Pure, jittable functions on arrays. Each has a plain JAX definition; a few have CPU kernels too."""
