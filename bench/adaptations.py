"""Changes that a peer needs to run a workload, or to run it at its best. None changes the gradients."""

import copy
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from bench.workloads import Workload


def for_opacus(workload: Workload) -> tuple[Workload, dict[str, nn.Parameter]]:
    """Return an adapted copy, and its parameters under the names that they have in the original."""
    adapted = replace(workload, model=copy.deepcopy(workload.model))
    parameters = adapted.parameters
    if workload.kind == "resnet":
        _remove_in_place_ops(adapted.model)
    if workload.kind == "vit":
        _move_tokens_into_a_layer(adapted.model)
    if workload.kind == "gpt2":
        _register_conv1d_sampler()
    if workload.kind in ("gpt2", "bert"):
        # Opacus needs the batch axis at the input of every layer, and the default positions have one row.
        tokens = workload.batch["input_ids"]
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        adapted = replace(adapted, batch={**workload.batch, "position_ids": positions})
    return adapted, parameters


def for_torch_func(workload: Workload) -> Workload | None:
    """Return a copy with attention that vmap can batch, or None for a model without attention."""
    if workload.kind not in ("vit", "gpt2", "bert"):
        return None
    model: Any = copy.deepcopy(workload.model)
    if workload.kind == "vit":
        for block in model.blocks:
            block.attn.fused_attn = False
        return replace(workload, model=model)

    # transformers branches on the values of a 2-D mask, which vmap refuses, but takes a 4-D mask as it is.
    model.set_attn_implementation("eager")
    present = workload.batch["attention_mask"].bool()
    visible = present[:, None, None, :].expand(-1, 1, present.shape[1], -1)
    if workload.kind == "gpt2":
        visible = visible.tril()
    mask = torch.where(visible, 0.0, torch.finfo(model.dtype).min).to(model.dtype)
    return replace(workload, model=model, batch={**workload.batch, "attention_mask": mask})


def _remove_in_place_ops(resnet: nn.Module) -> None:
    """Backward hooks, which Opacus relies on, forbid writing to a layer's output."""
    from torchvision.models.resnet import BasicBlock

    def forward(block: Any, x: Tensor) -> Tensor:
        shortcut = x if block.downsample is None else block.downsample(x)
        return block.relu(block.bn2(block.conv2(block.relu(block.bn1(block.conv1(x))))) + shortcut)

    for module in resnet.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False
        if isinstance(module, BasicBlock):
            module.forward = MethodType(forward, module)


class _Tokens(nn.Module):
    def __init__(self, cls_token: nn.Parameter, pos_embed: nn.Parameter) -> None:
        super().__init__()
        self.cls_token = cls_token
        self.pos_embed = pos_embed

    def forward(self, patches: Tensor) -> Tensor:
        return torch.cat([self.cls_token.expand(len(patches), -1, -1), patches], dim=1) + self.pos_embed


def _move_tokens_into_a_layer(vit: Any) -> None:
    """With parameters on the root module, Opacus would run the whole model a second time, under torch.func."""
    vit.tokens = _Tokens(vit.cls_token, vit.pos_embed)
    vit.cls_token = vit.pos_embed = None
    vit._pos_embed = lambda patches: vit.tokens(patches)


def _register_conv1d_sampler() -> None:
    """Without a sampler of its own, GPT-2's transposed linear layer takes Opacus's slower generic route."""
    from opacus.grad_sample import register_grad_sampler
    from transformers.pytorch_utils import Conv1D

    @register_grad_sampler(Conv1D)
    def sampler(layer: Any, activations: list[Tensor], backprops: Tensor) -> dict[nn.Parameter, Tensor]:
        return {layer.weight: activations[0].mT @ backprops, layer.bias: backprops.sum(dim=1)}
