"""Small trained models that ship with the package. Each is an ordinary checkpoint, with a card of its figures."""

from pathlib import Path

MODELS = Path(__file__).parent / "models"
NAMES = ("gpt", "mha", "gqa", "mqa", "mla", "landmark", "local", "shared", "hybrid", "passkey")
DEFAULT = "gqa"
CARD = "card.json"
