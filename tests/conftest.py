import os

import jax
import pytest
from hypothesis import settings

# Compiling is most of the tests' time, and JAX 0.10's older code generator halves it.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
jax.config.update("jax_enable_x64", True)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    # Thousands of live executables exhaust a process's memory maps.
    yield
    jax.clear_caches()
