"""manifest.json, which holds the model's config, the context and chunk lengths, and each part's path and bits."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from minigpt.config import Config
from minigpt.errors import InputError, require, require_integer
from minigpt.system.files import read_json, require_format, write_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PACKAGE = ".mlpackage"
COMPILED = ".mlmodelc"

# The Neural Engine's limits. lint.py gives their sources.
LONGEST_AXIS = 16_384
ALIGNMENT = 32  # float16 values in 64 bytes
LARGEST_PACKAGE_MB = 1000
LARGEST_PRODUCT = 32_752  # half of float16's range
HIDDEN = -3e4  # the mask's value for a hidden key, because the Neural Engine needs a finite one


def aligned(width: int) -> int:
    return math.ceil(width / ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Part:
    path: str  # the .mlpackage or .mlmodelc; a relative path starts at the export's folder
    bits: int = 16


@dataclass(frozen=True)
class PartPaths:
    """Parts to use in place of the export's own. Each is an .mlpackage or, on a Mac, a compiled .mlmodelc.

    They must come from exports of one model, with the same --context and --chunk. That is checked only for a part that
    still lies in its export's folder. Any other is taken to have the bits of the part that it replaces.
    """

    embedding: Path | None = None
    """The embedding table. Default: the export's own."""
    body: tuple[Path, ...] | None = None
    """The transformer blocks: one path for each body of the export, in order. Default: the export's own."""
    head: Path | None = None
    """The output head. Default: the export's own."""


@dataclass(frozen=True)
class Manifest:
    source: str  # the model that was exported, which `verify` loads
    config: Config
    context: int
    chunk: int
    embedding: Part
    bodies: tuple[Part, ...]
    head: Part

    @property
    def slots(self) -> int:
        """The length of the cache. It can exceed the context, because the last chunk is written with its padding."""
        return aligned(math.ceil(self.context / self.chunk) * self.chunk)

    @property
    def head_outputs(self) -> list[str]:
        return [f"logits_{index}" for index in range(math.ceil(self.config.vocab_size / LONGEST_AXIS))]

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.embedding, *self.bodies, self.head)

    def write(self, folder: Path) -> None:
        write_json(
            folder / MANIFEST, {"format_version": FORMAT_VERSION, **asdict(self), "config": self.config.as_json()}
        )

    @classmethod
    def read(cls, folder: Path, paths: PartPaths | None = None) -> "Manifest":
        """The export in `folder`, with any parts that `paths` names in place of its own."""
        manifest = cls._parse(folder)._with_parts(paths or PartPaths())
        missing = ", ".join(part.path for part in manifest.parts if not (folder / part.path).is_dir())
        require(not missing, f"{folder / MANIFEST} names {missing}, which is missing; fix the path, or export again.")
        return manifest

    @classmethod
    def _parse(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        require(path.is_file(), f"{folder} has no {MANIFEST}; give the folder that `minigpt export coreml` wrote.")
        saved = read_json(path)
        require_format(saved.pop("format_version", None), FORMAT_VERSION, path)
        try:
            parts = {name: Part(**saved[name]) for name in ("embedding", "head")}
            bodies = tuple(Part(**body) for body in saved["bodies"])
            saved |= parts | {"bodies": bodies, "config": Config.from_json(saved["config"])}
            manifest = cls(**saved)
            for name in ("context", "chunk"):
                require_integer(name, saved[name] or 0, high=LONGEST_AXIS)
            require(all(isinstance(part.path, str) for part in manifest.parts), "a part's path is not text")
        except (KeyError, TypeError, InputError) as error:
            raise InputError(f"{path} is damaged ({error}); export again.") from None
        return manifest

    def _with_parts(self, paths: PartPaths) -> "Manifest":
        count = len(self.bodies)
        body_paths = [None for _ in self.bodies] if paths.body is None else paths.body
        require(len(body_paths) == count, f"--body has {len(body_paths)} paths, but this export needs {count}.")
        return replace(
            self,
            embedding=self._substitute(self.embedding, paths.embedding),
            bodies=tuple(map(self._substitute, self.bodies, body_paths)),
            head=self._substitute(self.head, paths.head),
        )

    def _substitute(self, own: Part, path: Path | None) -> Part:
        if path is None:
            return own
        is_part = path.is_dir() and path.suffix in (PACKAGE, COMPILED)
        require(is_part, f"There is no {PACKAGE} or {COMPILED} at {path}; check the path.")

        # If the part lies in an export, that export's manifest says what it is and how many bits it has.
        bits = own.bits
        if (path.parent / MANIFEST).is_file():
            other = self._parse(path.parent)
            for part in other.parts:
                if Path(part.path).stem == path.stem:
                    self._check_fits(own, other, part, path)
                    bits = part.bits
        return Part(str(path.absolute()), bits)

    def _check_fits(self, own: Part, other: "Manifest", part: Part, path: Path) -> None:
        require(
            (other.config, other.context, other.chunk) == (self.config, self.context, self.chunk),
            f"{path} was exported from another model, or with another --context or --chunk; export it again.",
        )
        require(
            other._role(part) == self._role(own),
            f"{path} is {other._role(part)}, but it was given as {self._role(own)}; check the flags and their order.",
        )

    def _role(self, part: Part) -> str:
        if part in self.bodies:
            return f"body {self.bodies.index(part) + 1} of {len(self.bodies)}"
        return "the head" if part == self.head else "the embedding"
