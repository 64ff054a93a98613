"""The immutable pytree base class."""

import equinox as eqx


class Module(eqx.Module):
    """A frozen pytree whose bound methods can be passed to `jax.jit`."""

    # Use plain bound methods. Hashing Equinox's, as `jax.jit` does, fails on their arrays.
    __getattribute__ = object.__getattribute__
