import os

import pytest
import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def long_way(monkeypatch):
    """Every call of a model's pass meets all checks and its rule, as it does after a loop or a checkpoint."""
    monkeypatch.setattr("psg.transforms.ways._way", lambda *args: 0)
