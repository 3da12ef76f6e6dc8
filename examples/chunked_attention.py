"""Attention that never holds a T x T matrix, with per-sample gradients.

Autograd would keep every chunk's scores. This `custom_vjp` keeps each row's sum instead, as a logarithm, and its
backward rebuilds one chunk of probabilities at a time. The code is written for one sample, and psg batches it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import psg

CHUNK = 16
Residuals = tuple[Tensor, ...]


def scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT * q.shape[-1] ** -0.5


def attention_fwd(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Residuals]:
    """Takes [..., T, d]. The output is rescaled as each chunk of keys adds to the row sums."""
    output, log_sums = q.new_zeros(*q.shape[:-1], v.shape[-1]), torch.full_like(q[..., :1], -torch.inf)
    for keys, values in zip(k.split(CHUNK, -2), v.split(CHUNK, -2), strict=True):
        chunk = scores(q, keys)
        updated = torch.logaddexp(log_sums, chunk.logsumexp(-1, keepdim=True))
        output, log_sums = output * (log_sums - updated).exp() + (chunk - updated).exp() @ values, updated
    return output, (q, k, v, output, log_sums)


def attention_bwd(residuals: Residuals, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, output, log_sums = residuals
    row_terms = (grad * output).sum(-1, keepdim=True)
    grad_q, grad_k, grad_v = torch.zeros_like(q), [], []
    for keys, values in zip(k.split(CHUNK, -2), v.split(CHUNK, -2), strict=True):
        probabilities = (scores(q, keys) - log_sums).exp()
        grad_scores = probabilities * (grad @ values.mT - row_terms) * q.shape[-1] ** -0.5
        grad_q = grad_q + grad_scores @ keys
        grad_k.append(grad_scores.mT @ q)
        grad_v.append(probabilities.mT @ grad)
    return grad_q, torch.cat(grad_k, -2), torch.cat(grad_v, -2)


@psg.custom_vjp
def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention_fwd(q, k, v)[0]


attention.def_vjp(attention_fwd, attention_bwd)


class Classifier(nn.Module):
    def __init__(self, width: int = 8, heads: int = 2) -> None:
        super().__init__()
        self.heads, self.qkv, self.head = heads, nn.Linear(width, 3 * width), nn.Linear(width, 3)

    def forward(self, x: Tensor, chunked: bool = True) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = attention(q, k, v) if chunked else F.scaled_dot_product_attention(q, k, v)
        return self.head(mixed.mean(2).flatten(1))


def main() -> None:
    torch.manual_seed(0)
    model = Classifier().double()
    x, y = torch.randn(6, 50, 8, dtype=torch.float64), torch.randint(3, (6,))

    print(psg.explain(model, (x, y)))
    grads = psg.per_sample_grads(model, (x, y))

    for i in range(len(x)):  # torch's own attention, one sample at a time
        loss = F.cross_entropy(model(x[i : i + 1], chunked=False), y[i : i + 1])
        for name, expected in zip(grads, torch.autograd.grad(loss, list(model.parameters())), strict=True):
            torch.testing.assert_close(grads[name][i], expected)
    print("The per-sample gradients equal the loop's.")


if __name__ == "__main__":
    main()
