"""AdamW on torch's fused kernel.

`torch.optim.AdamW` imports torch's compiler when it is built, which takes longer than training a
small model does.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from .resume import Groups

MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class AdamW:
    """Matrices decay, and biases and norms do not."""

    def __init__(self, parameters: Sequence[Tensor], weight_decay: float) -> None:
        self.parameters, self.weight_decay = parameters, weight_decay
        self.state: Groups = {}  # by each parameter's place, once it has had a gradient

    def zero_grad(self) -> None:
        for each in self.parameters:
            each.grad = None

    def moments(self, place: int) -> dict[str, Tensor]:
        if str(place) not in self.state:
            parameter = self.parameters[place]
            zeros = (
                torch.zeros_like(parameter),
                torch.zeros_like(parameter),
                parameter.new_zeros(()),
            )
            self.state[str(place)] = dict(zip(MOMENTS, zeros, strict=True))
        return self.state[str(place)]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for decays in (True, False):
            found = [
                (each, each.grad, *map(self.moments(place).get, MOMENTS))
                for place, each in enumerate(self.parameters)
                if each.grad is not None and (each.ndim > 1) == decays
            ]
            if not found:
                continue
            weights, gradients, means, squares, steps = map(list, zip(*found, strict=True))
            adam(
                *(weights, gradients, means, squares, [], steps),
                fused=True,
                decoupled_weight_decay=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=learning_rate,
                weight_decay=self.weight_decay * decays,
                eps=1e-8,
                maximize=False,
            )
