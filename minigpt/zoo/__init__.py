"""Small trained models that ship with the package. Each is an ordinary checkpoint, with a card of its figures.

Their weights are stored in 16 bits. To ship a retrained model, copy its folder over the one in models/.
"""

from pathlib import Path

MODELS = Path(__file__).parent / "models"
NAMES = ("gpt", "mha", "gqa", "mqa", "mla", "landmark", "local", "shared", "hybrid", "passkey")
DEFAULT = "gqa"
CARD = "card.json"
