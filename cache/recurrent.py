"""What a recurrent layer remembers: a state of fixed size, in place of a slot for each token."""

from typing import Any

from torch import Tensor

from minigpt.cache.interface import State, Update
from minigpt.cache.layer import LayerCache
from minigpt.cache.policy import Policy
from minigpt.cache.step import Call
from minigpt.cache.stores.store import Store
from minigpt.config import Config, LayerConfig


class RecurrentCache(LayerCache):
    """Its store stays empty, and its policy is never asked.

    An update makes a new state and leaves the old one as it was. So a fork shares the tensors, and copies nothing.
    """

    stores_tokens = False
    attends = False

    def __init__(self, config: Config, layer: LayerConfig, policy: Policy, store: Store) -> None:
        super().__init__(config, layer, policy, store, kv_heads=1)
        self.memory: State = {}

    def recur(self, update: Update, inputs: Tensor) -> Tensor:
        out, self.memory = update(inputs, self.memory)
        return out

    def why_no_rewind(self, undone: Call) -> str:
        return "a DeltaNet layer has mixed those tokens into its state"

    def state(self) -> dict[str, Any]:
        return super().state() | {"memory": self.memory}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self.memory = state["memory"]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.memory.values())
