import jax
import pytest
from hypothesis import settings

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
