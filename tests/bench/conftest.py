import pytest
import torch


@pytest.fixture
def tf32_restored():
    """The suite sets TF32 for its whole process."""
    backends = torch.backends
    before = backends.cudnn.allow_tf32, backends.cuda.matmul.fp32_precision
    yield
    backends.cuda.matmul.allow_tf32 = False
    backends.cudnn.allow_tf32, backends.cuda.matmul.fp32_precision = before


@pytest.fixture
def child_environment(monkeypatch):
    # At toy size threads only wait for each other, which takes very long on a busy machine.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    # pytest-benchmark turns itself off if it believes that it is in an xdist worker.
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "PYTEST_XDIST_TESTRUNUID", "PYTEST_ADDOPTS"):
        monkeypatch.delenv(name, raising=False)
