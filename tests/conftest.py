import jax
import pytest
from hypothesis import settings

from tests.support import shapes

jax.config.update("jax_num_cpu_devices", 4)  # for meshes; everything else runs on the first
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

with shapes.checked("jaxir.ops"):
    import jaxir
    from jaxir.ops import native

from tests.support import models  # noqa: E402


def pytest_sessionstart():
    if not native.available():
        pytest.exit("the tests need the native kernels: run `make test`", returncode=1)


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXIR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _forget_programs():
    """Thousands of live programs would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """A two-layer llama in Q8_0, with one token for each byte and a chat template."""
    return models.write_llama(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def tiny(tiny_file):
    return jaxir.load(tiny_file)
