"""The peer's matmuls: PyTorch's own, or oneDNN's, which on AMD's CPUs can be twice as fast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# On a GPU the peer always uses TF32, as mmcap does under the precision "default".
torch.backends.cuda.matmul.allow_tf32 = True

Linear = Callable[..., Tensor]


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, inputs = grad.flatten(0, -2), x.flatten(0, -2)
        d_x = _onednn(grad, weight.T) if ctx.needs_input_grad[0] else None
        if not any(ctx.needs_input_grad[1:]):
            return (d_x, None, None)[: len(ctx.needs_input_grad)]
        # oneDNN wants its first operand in row order, so the narrower one is transposed.
        if rows.shape[1] <= inputs.shape[1]:
            d_weight = _onednn(rows.T.contiguous(), inputs.T)
        else:
            d_weight = _onednn(inputs.T.contiguous(), rows.T).T
        return (d_x, d_weight, rows.sum(0))[: len(ctx.needs_input_grad)]


def trainable(side: str) -> Linear:
    return _OneDnnLinear.apply if side.endswith("onednn") else functional.linear


def frozen(side: str, weight: Tensor, bias: Tensor | None = None) -> Linear:
    """A layer whose weights are laid out for the kernel once."""
    if not side.endswith("onednn"):
        return lambda x: functional.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
    return lambda x: _onednn(x, packed, bias)
