"""Find the handwritten digits that pull hardest on a trained network.

Trains a small CNN on scikit-learn's digits, takes every sample's own gradient with psg, checks the answer against a
loop over samples, times both, and draws the samples whose gradients are largest. Nothing is downloaded.

    python examples/demo.py
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

import psg

TRAINING_SAMPLES = 1285  # Of 1797, which leaves 512 that the network has not seen.
EPOCHS = 12
TIMING_ROUNDS = 5
TOLERANCE = 1e-4
SHADES = " .:+#@"

Grads = dict[str, Tensor]


def load_data() -> tuple[Tensor, Tensor]:
    """Images [1797, 1, 8, 8] with values from 0 to 1, and their labels."""
    digits = load_digits()
    return torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16, torch.tensor(digits.target).long()


def train(images: Tensor, labels: Tensor) -> nn.Module:
    # An ordinary model: psg needs no wrapper and no special layers.
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.GroupNorm(4, 32),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in trange(EPOCHS, desc="Training", unit="epoch", leave=False, disable=None):
        for rows in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model


def psg_grads(model: nn.Module, images: Tensor, labels: Tensor) -> Grads:
    """{parameter name: Tensor[B, *shape]}. Without a loss function, (inputs, integer labels) means cross-entropy."""
    return psg.per_sample_grads(model, (images, labels))


def loop_grads(model: nn.Module, images: Tensor, labels: Tensor) -> Grads:
    """The same the slow way, with a forward and a backward pass for each sample."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    samples = [
        torch.autograd.grad(F.cross_entropy(model(image), label), parameters)
        for image, label in zip(images.split(1), labels.split(1), strict=True)
    ]
    return {name: torch.stack([sample[i] for sample in samples]) for i, name in enumerate(names)}


def largest_relative_error(grads: Grads, expected: Grads) -> float:
    errors = [(grads[name] - expected[name]).abs().max() / expected[name].abs().max() for name in expected]
    return torch.stack(errors).max().item()


def median_seconds(*functions: Callable[[], object]) -> list[float]:
    """Time the functions in turns, so that a busy moment on the machine slows all of them."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(TIMING_ROUNDS):
        for function, seconds in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in times]


def draw(rows: Tensor, images: Tensor, labels: Tensor, predictions: Tensor, norms: Tensor) -> None:
    """Print these samples side by side. A pixel takes two characters, which makes it about square."""
    cards = []
    for i in rows:
        shades = (images[i, 0] * (len(SHADES) - 1)).round().long().tolist()
        picture = ["".join(2 * SHADES[shade] for shade in line) for line in shades]
        cards.append([*picture, f"label {labels[i]}", f"predicted {predictions[i]}", f"norm {norms[i]:.3g}"])
    for line in zip(*cards, strict=True):
        print("   ".join(part.center(16) for part in line).rstrip())


def main() -> None:
    torch.manual_seed(0)
    images, labels = load_data()
    model = train(images[:TRAINING_SAMPLES], labels[:TRAINING_SAMPLES])
    images, labels = images[TRAINING_SAMPLES:], labels[TRAINING_SAMPLES:]
    predictions = model(images).argmax(dim=1)
    accuracy = (predictions == labels).float().mean()
    print(f"Trained a small CNN. It reads {accuracy:.1%} of {len(images)} unseen digits correctly.\n")

    grads = psg_grads(model, images, labels)
    print("psg.per_sample_grads(model, (images, labels)) gives a gradient for each of them:")
    for name, grad in grads.items():
        print(f"  {name:9} {list(grad.shape)}")

    error = largest_relative_error(grads, loop_grads(model, images, labels))
    if not error <= TOLERANCE:  # Written so that NaN fails too.
        sys.exit(f"psg does not match the loop over samples: relative error {error:.1e}, above {TOLERANCE:.0e}.")
    print(f"\nThey match a loop over samples, with a largest relative error of {error:.1e}.")

    fast, slow = median_seconds(lambda: psg_grads(model, images, labels), lambda: loop_grads(model, images, labels))
    print(f"psg takes {1000 * fast:.0f} ms and the loop {1000 * slow:.0f} ms: a speed-up of {slow / fast:.1f}x.\n")

    norms = torch.cat([grad.flatten(1) for grad in grads.values()], dim=1).norm(dim=1)
    print(f"The largest gradients belong to the digits that surprise the network (median norm {norms.median():.2g}):\n")
    draw(norms.topk(4).indices, images, labels, predictions, norms)


if __name__ == "__main__":
    main()
