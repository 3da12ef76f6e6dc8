"""What the two image scripts share."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from training.loop import Task


def classification(title: str, model: nn.Module, train: TensorDataset, test: TensorDataset) -> Task:
    """For datasets of (image, label), which psg takes to mean cross-entropy."""

    def accuracy(device: torch.device) -> float:
        batches = zip(*(tensor.split(1000) for tensor in test.tensors), strict=True)
        return sum(int((model(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in batches) / len(test)

    return Task(title, model, train, accuracy)
