"""The device that a program is tuned for."""

import jax


def on_cpu() -> bool:
    """Whether the default device is a CPU. Only speed and memory may depend on the answer."""
    return jax.default_backend() == "cpu"
