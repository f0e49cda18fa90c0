"""How the weights are initialised, and how they are updated from their gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from minigpt.errors import RunError
from minigpt.model import Model, writes_to_residual
from minigpt.training.muon import Muon
from minigpt.training.recipe import Recipe

INITIAL_LOSS_SCALE = 2.0**14
GROWTH_INTERVAL = 2000  # steps between doublings of the loss scale, as in torch.amp.GradScaler's documentation
NEVER = 2**31 - 1  # as a number of steps


class Optimiser:
    """One or two torch optimisers, with gradient clipping, the learning-rate schedule and loss scaling."""

    def __init__(self, model: Model, recipe: Recipe, scale_loss: bool = False) -> None:
        self.recipe = recipe
        self.device = model.device
        self.parameters = dict(model.named_parameters())
        self.optimisers = _muon_and_adamw(model, recipe) if recipe.optimizer == "muon" else _adamw(model, recipe)
        self.groups = [group for optimiser in self.optimisers for group in optimiser.param_groups]
        self.peak_rates = [group["lr"] for group in self.groups]
        self.scaler = _grad_scaler(self.device, INITIAL_LOSS_SCALE, enabled=scale_loss)

    def step(self, step: int) -> None:
        """Update the weights. `step` counts from 0, and sets the learning rate."""
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item()

        # scaler.step() would decide for each optimiser separately, but an overflow must skip the step in both.
        if math.isfinite(norm):
            if 0 < self.recipe.clip < norm:
                torch._foreach_div_(gradients, norm / self.recipe.clip)
            for group, peak_rate in zip(self.groups, self.peak_rates, strict=True):
                group["lr"] = peak_rate * self.recipe.rate_scale(step)
            for optimiser in self.optimisers:
                optimiser.step()
        elif self.scaler.get_scale() <= 1:  # the loss is not scaled up, so scaling did not cause the overflow
            raise RunError(f"Training diverged at step {step + 1}: the gradient is {norm}. Lower --learning-rate.")
        # The scale must grow again, or one bad batch would lower it for good. GradScaler would count the steps since
        # the last overflow. Going by the step's number instead leaves no count for a checkpoint to save.
        should_grow = math.isfinite(norm) and (step + 1) % GROWTH_INTERVAL == 0
        self.scaler.update(new_scale=2 * self.scaler.get_scale() if should_grow else None)

    def state(self) -> dict[str, Tensor]:
        """The state as one flat dictionary, which safetensors can store. Its keys are "parameter/quantity"."""
        tensors = {"loss_scale": torch.tensor(self.scaler.get_scale())}
        for name, parameter in self.parameters.items():
            for optimiser in self.optimisers:
                for quantity, value in optimiser.state.get(parameter, {}).items():
                    tensors[f"{name}/{quantity}"] = value
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        tensors = dict(tensors)
        loss_scale = tensors.pop("loss_scale").item()
        if loss_scale > 1:  # a run that did not use float16 saved 1, which is too small for one that does
            self.scaler = _grad_scaler(self.device, loss_scale, self.scaler.is_enabled())

        optimiser_of: dict[Tensor, torch.optim.Optimizer] = {}
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                optimiser_of |= dict.fromkeys(group["params"], optimiser)
        for key, value in tensors.items():
            name, _, quantity = key.rpartition("/")
            parameter = self.parameters[name]
            optimiser_of[parameter].state[parameter][quantity] = value.to(parameter.device, copy=True)


def _grad_scaler(device: torch.device, loss_scale: float, enabled: bool) -> torch.amp.GradScaler:
    """Small gradients round to zero in float16, so the loss is multiplied by a scale before the backward pass.

    The scale is halved whenever the gradients overflow. `Optimiser.step` makes it grow again.
    """
    return torch.amp.GradScaler(device.type, init_scale=loss_scale, growth_interval=NEVER, enabled=enabled)


def _adamw(model: Model, recipe: Recipe) -> list[torch.optim.Optimizer]:
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    vectors = [weight for weight in model.parameters() if weight.ndim != 2]
    groups: list[dict[str, Any]] = [
        {"params": matrices, "weight_decay": recipe.weight_decay},
        {"params": vectors, "weight_decay": 0},
    ]
    return [torch.optim.AdamW(groups, recipe.peak_rate, recipe.betas, fused=True)]


def _muon_and_adamw(model: Model, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Muon trains the matrices in the blocks. The embedding and the head have a row per token, and AdamW suits them."""
    matrices = []
    embeddings = []
    rest = []
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and name.startswith("layers"):
            matrices.append(weight)
        elif name.startswith("embed") and not model.config.tie_embeddings:
            embeddings.append(weight)
        else:
            rest.append(weight)
    groups: list[dict[str, Any]] = [{"params": embeddings, "lr": recipe.embedding_rate}, {"params": rest}]
    adamw = torch.optim.AdamW(groups, recipe.head_rate, recipe.betas, weight_decay=0, fused=True)
    return [Muon(matrices, recipe.peak_rate, recipe.weight_decay), adamw]


@torch.no_grad()
def start_as_identity(model: Model) -> None:
    """Zero the output projections and the head. Each block then starts as the identity, so early steps can be large.

    The other matrices are scaled so that their outputs have about the same variance as their inputs.
    """
    for name, weight in model.named_parameters():
        if writes_to_residual(name) or name.startswith("lm_head"):
            weight.zero_()
        elif weight.ndim == 2 and name.startswith("layers"):
            weight.normal_(std=weight.size(1) ** -0.5)
        elif weight.ndim == 2 and not model.config.tie_embeddings:
            weight.normal_()
