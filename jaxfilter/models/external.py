"""NumPy simulators, called from compiled code."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ..numerics.derivatives import refuse_derivative
from ..numerics.trees import as_count


def external(fn: Callable[..., Any], *, size: int | None = None) -> "External":
    """Wrap a NumPy function, for the methods that need no derivatives.

    Pass the result to a model or a control problem in place of a JAX function. It receives NumPy
    arrays for one state at a time, and a `numpy.random.Generator` in place of a key.

    Args:
        fn: The function. It must depend on its arguments alone.
        size: The length of its result. Only an observation needs this, and only to be simulated.
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function; got {type(fn).__name__}.")
    return External(fn, None if size is None else as_count(size, "size"))


class External(eqx.Module):
    fn: Callable[..., Any] = eqx.field(static=True)
    size: int | None = eqx.field(static=True)

    def __call__(self, *args: Any) -> Any:
        raise TypeError(
            f"`{self.name}` is wrapped in jf.external, which JAX code cannot call. Pass it "
            "straight to a model or a problem."
        )

    @property
    def name(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)

    def call(self, shape: tuple[int, ...] | None, dtype: Any, args: Any) -> Array:
        if shape is None:
            if self.size is None:
                raise TypeError(f"Say how long its result is: jf.external({self.name}, size=...).")
            shape = (self.size,)
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, args))
        packed = [_pack(leaf) for leaf in leaves]
        readers = [_reader(leaf) for leaf in leaves]
        rank, expected = packed[0].ndim, shape

        def on_host(*batched: Any) -> np.ndarray:
            arrays = [np.array(array, order="C") for array in batched]
            batch = arrays[0].shape[: arrays[0].ndim - rank]
            results = np.empty(batch + expected, dtype)
            for index in np.ndindex(batch):
                values = [read(array[index]) for read, array in zip(readers, arrays, strict=True)]
                value = np.asarray(self.fn(*jax.tree.unflatten(structure, values)))
                if value.size != np.prod(expected):
                    raise ValueError(f"`{self.name}` gave shape {value.shape}, not {expected}.")
                results[index] = value.reshape(expected)
            return results[..., None].view(np.uint8)

        result_type = jax.ShapeDtypeStruct((*shape, np.dtype(dtype).itemsize), np.uint8)
        result = jax.pure_callback(on_host, result_type, *packed, vmap_method="broadcast_all")
        return refuse_derivative(
            lax.bitcast_convert_type(result, dtype),
            leaves,
            f"`{self.name}` is wrapped in jf.external and has no derivative. Write it in JAX, or "
            "use a method that needs none, such as EnKF, ParticleFilter or, in control, "
            "IdentifyThenSolve, and take no gradient through its arguments.",
        )


def _is_key(leaf: Array) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _pack(leaf: Array) -> Array:
    # Callbacks run on threads that do not see `jax.enable_x64`, so wide values travel as bytes.
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    if leaf.dtype.itemsize == 1:
        return leaf[..., None]
    return lax.bitcast_convert_type(lax.stop_gradient(leaf), jnp.uint8)


def _reader(leaf: Array) -> Callable[[np.ndarray], Any]:
    dtype = leaf.dtype
    return np.random.default_rng if _is_key(leaf) else lambda raw: raw.view(dtype)[..., 0][()]
