"""Find wrong labels by their influence on test samples.

Flips some labels of scikit-learn's digits and trains a small network on them. A step on a training sample changes a
test sample's loss in proportion to the inner product of their gradients, which `psg.grad_dots` gives for a whole
training set in one pass. The samples that work hardest against the test samples turn out to be the flipped ones.

    python examples/influence.py
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import psg

TRAINING_SAMPLES = 1500  # Of 1797. The rest are the test samples, whose labels stay right.
FLIPPED = 45
EPOCHS = 15

Data = tuple[Tensor, Tensor]


def train(images: Tensor, labels: Tensor) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model


def influence(model: nn.Module, training: Data, image: Tensor, label: Tensor) -> Tensor:
    """For each training sample, how fast a step on it lowers the loss of one test sample. Harm is negative."""
    gradient = psg.per_sample_grads(model, (image[None], label[None]))
    return psg.grad_dots(model, training, vector={name: rows[0] for name, rows in gradient.items()})


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images, truth = torch.tensor(digits.data).float()[order] / 16, torch.tensor(digits.target).long()[order]
    test = list(zip(images[TRAINING_SAMPLES:], truth[TRAINING_SAMPLES:], strict=True))
    flipped = torch.randperm(TRAINING_SAMPLES)[:FLIPPED]
    labels = truth[:TRAINING_SAMPLES].clone()
    labels[flipped] = (labels[flipped] + torch.randint(1, 10, (FLIPPED,))) % 10
    training = images[:TRAINING_SAMPLES], labels
    model = train(*training)

    scores = influence(model, training, *test[0])
    print(f"The training samples that most harm one test image of a {test[0][1]}:\n")
    print("sample  influence  label  true label")
    for row in scores.argsort()[:5].tolist():
        print(f"{row:6}  {scores[row]:9.2f}  {labels[row]:5}  {truth[row]:10}")

    # Each test sample speaks for the images that resemble it. Scaled alike, the hard ones do not drown the rest.
    harm = torch.zeros(TRAINING_SAMPLES)
    for image, label in test:
        scores = influence(model, training, image, label)
        harm += (scores / scores.norm()).clamp(max=0).square()
    found = int(torch.isin(harm.topk(FLIPPED).indices, flipped).sum())
    print(f"\nOver all {len(test)} test samples, the {FLIPPED} most harmful of {TRAINING_SAMPLES} training samples")
    print(f"include {found} of the {FLIPPED} flipped labels.")


if __name__ == "__main__":
    main()
