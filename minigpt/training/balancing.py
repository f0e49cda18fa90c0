"""Training a mixture of experts: the routers' balancing losses are added to the loss of each batch.

That loss (Fedus et al., 2022) is smallest when the experts get equal shares of a batch, and no token is ever dropped.
The reported loss does not include it. Under torchrun each process balances its own share of the batch, so the weights
differ slightly from those of a single process. DeepSeek-V3's routing bias is loaded, but is not trained.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from minigpt.experts import Router, Routes, balancing_loss

WEIGHT = 0.01  # beside the cross-entropy, as in the Switch Transformer


class Balancing:
    """A model returns only its logits, so the routers' choices are collected with forward hooks."""

    def __init__(self, model: nn.Module) -> None:
        self.routers = [module for module in model.modules() if isinstance(module, Router)]
        self.losses: list[Tensor] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.losses = []
        with ExitStack() as hooks:
            for router in self.routers:
                hooks.enter_context(router.register_forward_hook(self._note))
            yield

    def added_to(self, loss: Tensor) -> Tensor:
        """`loss`, with the mean balancing loss of the forward pass that gave it."""
        losses = self.losses
        self.losses = []
        return loss + WEIGHT * sum(losses) / len(losses) if losses else loss

    def _note(self, router: nn.Module, inputs: object, routes: Routes) -> None:
        if routes.scores.requires_grad:
            self.losses.append(balancing_loss(routes))
