import functools
import os
import tempfile

import numpy as np
import pytest

import tegula
from tegula import _core

# For what is compiled outside any one test.
SESSION_CACHE = tempfile.TemporaryDirectory(prefix="tegula-tests-")
os.environ["TEGULA_CACHE_DIR"] = SESSION_CACHE.name
os.environ["TEGULA_VERIFY"] = "1"
# A process that a test starts finds `support` too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.path.dirname(__file__)]))
for variable in ("TEGULA_TARGET", "TEGULA_SIMULATE", "TEGULA_CACHE_BYTES"):
    os.environ.pop(variable, None)

DESTINATIONS = {
    "cpu": {"target": "cpu"},
    "sm_80": {"target": "cuda:sm_80", "simulate": True},
    "sm_90a": {"target": "cuda:sm_90a", "simulate": True},
}
if _core.gpu_present():
    DESTINATIONS |= {"gpu": {"target": "cuda"}, "gpu_sm_80": {"target": "cuda:sm_80"}}


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=DESTINATIONS, scope="session")
def compile_for(request):
    """`tegula.compile` for each place where a kernel can run here. `.keywords` holds its target."""
    return functools.partial(tegula.compile, **DESTINATIONS[request.param])


@pytest.fixture
def everywhere(compile_for, monkeypatch):
    """Sends `tegula.ops` to each of those places."""
    monkeypatch.setenv("TEGULA_TARGET", compile_for.keywords["target"])
    monkeypatch.setenv("TEGULA_SIMULATE", str(int(compile_for.keywords.get("simulate", False))))
