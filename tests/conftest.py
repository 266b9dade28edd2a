import gc
import os
import pathlib

import hypothesis
import mock_gpu
import pytest
from mock_gpu import EMULATOR
from support import ROOT

from gradsmith import _native
from gradsmith._runtime import jit, toolchains
from gradsmith._tf import fallback

toolchains.EXTRA["emulator"] = toolchains.host(
    ["-O1", "-include", str(ROOT / "ops_cuda/emulator/emulator.h"), str(EMULATOR)], is_cuda=True
)
os.environ.setdefault("GRADSMITH_VERIFY", "1")
# The emulator is a new card after each of its settings.
os.environ.setdefault("GRADSMITH_SELF_TEST", "0")
os.environ.setdefault("GRADSMITH_CACHE", str(ROOT / "build/cache"))

hypothesis.settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None
)
hypothesis.settings.register_profile(
    "full", hypothesis.settings.get_profile("quick"), max_examples=400
)
hypothesis.settings.load_profile("quick")

BACKENDS = _native.backends()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Turns the markers `quick_for` and `quick_on_this_cpu` into `full`, and heeds `first`."""
    for item in items:
        words = set(item.callspec.id.split("-")) if hasattr(item, "callspec") else set()
        is_slow = any(words.isdisjoint(mark.args) for mark in item.iter_markers("quick_for"))
        if item.get_closest_marker("quick_on_this_cpu"):
            is_slow |= _native.current_backend() not in words
        if is_slow:
            item.add_marker(pytest.mark.full)
    items.sort(key=lambda item: not item.get_closest_marker("first"))


def pytest_collection_finish():
    """Each full collection would go through all of TensorFlow's objects again."""
    gc.freeze()
    gc.set_threshold(20_000)


def _use(name):
    if not BACKENDS[name]:
        pytest.skip(f"this CPU cannot run {name}")
    before = _native.current_backend()
    _native.use_backend(name)
    yield name
    _native.use_backend(before)


@pytest.fixture(params=list(BACKENDS))
def backend(request):
    """Runs the ops on each instruction set, and on the CUDA emulator in both orders of threads."""
    yield from _use(request.param)


@pytest.fixture(params=[name for name in BACKENDS if not name.startswith("emulator")])
def instruction_set(request):
    yield from _use(request.param)


@pytest.fixture(params=[_native.current_backend(), "emulator"])
def device(request):
    """This CPU's own instruction set and the emulator, for tests that compile as they go."""
    yield from _use(request.param)


@pytest.fixture
def gpu():
    """The emulator, which keeps a log. Its settings are brought back afterwards."""
    mock_gpu.configure(keeps_log=True)
    for _ in _use("emulator"):
        yield mock_gpu
    mock_gpu.reset()


@pytest.fixture
def without_compiler(monkeypatch):
    """Each kernel's graph runs in stock ops, which tests all before the schedule at little cost.

    Any other failure of ours is still an error.
    """
    cause, catch = "the test has taken the compiler away", fallback.Net.catch

    def refuse(*_):
        raise OSError(cause)

    def quietly(net, error):
        if cause not in str(error):
            catch(net, error)

    monkeypatch.setattr(jit.Compiler, "compile", refuse)
    monkeypatch.setattr(fallback.Net, "catch", quietly)
    monkeypatch.setattr(fallback, "net_under", lambda _: fallback.Net("a test"))


@pytest.fixture
def data():
    if not os.environ.get("GRADSMITH_DATA"):
        pytest.skip("GRADSMITH_DATA does not name the folder of outside data")
    return pathlib.Path(os.environ["GRADSMITH_DATA"])
