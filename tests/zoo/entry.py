"""What the sweep knows of an architecture, and the parts that the builders share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

# One sample is full and two are equally long, so the samples agree on a mask neither all nor not at all.
LENGTHS = torch.tensor([8, 3, 6, 3])
B, T, VOCABULARY, CLASSES = len(LENGTHS), 8, 41, 3


class Entry(NamedTuple):
    library: str
    kind: str
    build: Callable  # () -> (model, batch, loss_fn)
    dtype: torch.dtype = torch.float64


def mask(stretch=1):
    return (torch.arange(T * stretch) < stretch * LENGTHS[:, None]).long()


def tokens(left=False):
    """Padded with id 0. Ids 1 and 2 are kept for the start and the end of a text."""
    keep = mask().flip(1) if left else mask()
    return {"input_ids": torch.randint(3, VOCABULARY, (B, T)) * keep, "attention_mask": keep}


def classes():
    return torch.randint(CLASSES, (B,))


def targets():
    """A text for a decoder, of other lengths than the input's."""
    return torch.randint(3, VOCABULARY, (B, 5)).masked_fill(torch.arange(5) >= torch.tensor([[2], [5], [3], [4]]), -100)


def own_loss(model, sample):
    return model(**sample).loss


def classifier_loss(model, sample):
    return F.cross_entropy(model(*sample[:-1]), sample[-1])
