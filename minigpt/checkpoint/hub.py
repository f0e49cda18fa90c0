"""Find a model's folder: in the zoo, on disk or on the Hugging Face Hub."""

import glob
import re
from contextlib import nullcontext
from pathlib import Path

from minigpt import zoo
from minigpt.checkpoint.native import CONFIG
from minigpt.checkpoint.tokenizer_files import SPECIAL_TOKENS, TOKENIZER_FILES
from minigpt.errors import InputError, require
from minigpt.system.files import WEIGHTS, current_folder, read_json

INDEX = "model.safetensors.index.json"  # lists the shards of a model whose weights are split over several files


def weight_files(folder: Path) -> list[str]:
    """The names of the files in `folder` that hold the weights."""
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    require(
        (folder / INDEX).exists(),
        f"{folder} has no {WEIGHTS}; finish its download, or restore it from a copy. "
        "If the model has only pickled weights, which are never loaded, convert them to safetensors.",
    )
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{folder / INDEX} has no weight_map; restore it from the model's source.")
    for name in shards.values():
        require(
            isinstance(name, str) and re.fullmatch(r"[^/\\:\0]+\.safetensors", name),
            f"{folder / INDEX} names the shard {name!r}; a shard must be a .safetensors file in the same folder.",
        )
    return sorted(set(shards.values()))


class Location:
    """A model's folder. For a Hub model, only config.json is there until `fetch_the_rest` is called.

    The caller can therefore refuse a model that we can't run before its weights are downloaded.

    A download by a branch's name makes the Hub's cache point that name at the newest commit, which is then what loads
    offline. So we download by the commit's hash, and use the name only when the model is complete.
    """

    def __init__(self, source: str | Path, revision: str | None = None) -> None:
        self.source = str(source)
        self.revision = revision
        path = current_folder(Path(source).expanduser())
        if source in zoo.NAMES and not (path / CONFIG).exists():  # a user's own run with that name takes priority
            path = zoo.MODELS / source
        self.is_local = path.is_dir() and self.source != ""
        if self.is_local:
            require_no_revision(source, revision)
            self.folder = path
            return
        is_hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
        require(
            is_hub_id and not Path(path.parts[0]).exists(),
            f"'{source}' is not a folder; name the --out of a training run, a Hub id, or a model of `minigpt zoo`.",
        )
        require(revision != "", "revision is empty; give a branch, a tag or a commit's hash.")
        self.commit_on_hub = self._ask_for_commit()
        self.folder = self._download([CONFIG], self.commit_on_hub or revision, show_progress=False)
        require((self.folder / CONFIG).exists(), f"'{source}' has no {CONFIG} on the Hub; check the spelling.")

    def fetch_the_rest(self) -> None:
        """Download the tokenizer and the weights, from the same commit as the config."""
        if self.is_local:
            return
        commit = self.folder.name
        is_first_download = not any(self.folder.glob("*.safetensors"))
        names = [CONFIG, *TOKENIZER_FILES, SPECIAL_TOKENS, WEIGHTS, INDEX]
        self._download(names, commit, is_first_download)
        shards = weight_files(self.folder)
        if not all((self.folder / name).exists() for name in shards):
            self._download(shards, commit, show_progress=True)
        if self.commit_on_hub:
            self._download([*names, *shards], self.revision, show_progress=False)  # this moves the name

    def fetch_tokenizer(self) -> None:
        """Download the tokenizer alone, from the same commit as the config."""
        if not self.is_local:
            self._download([*TOKENIZER_FILES, SPECIAL_TOKENS], self.folder.name, show_progress=False)

    def _ask_for_commit(self) -> str | None:
        from huggingface_hub import HfApi

        try:
            return HfApi().model_info(self.source, revision=self.revision).sha
        except Exception:  # `_download` then uses the cache, or names the cause
            return None

    def _download(self, names: list[str], revision: str | None, show_progress: bool) -> Path:
        """Download those of the named files that the repository has, and return their folder in the Hub's cache."""
        from huggingface_hub import constants, errors, snapshot_download  # imported here, because it is slow to import
        from huggingface_hub.utils.tqdm import disable_progress_bars

        patterns = [glob.escape(name) for name in names]
        try:
            with nullcontext() if show_progress else disable_progress_bars():
                return Path(snapshot_download(self.source, revision=revision, allow_patterns=patterns))
        except errors.GatedRepoError:
            cause = "is gated; accept its terms on the Hub, and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            cause = f"has no revision {revision!r} on the Hub; give a branch, a tag or a commit's hash"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            cause = "is neither a folder nor on the Hub; check the spelling, or set HF_TOKEN if it is private"
        except errors.LocalEntryNotFoundError:
            obstacle = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hub did not serve it"
            download = f"download of revision {self.revision!r}" if self.revision else "download"
            cause = (
                f"is not a folder, a model of `minigpt zoo` or a finished {download}, and {obstacle}; "
                "check the name and the connection"
            )
        except Exception as error:  # the HTTP client's errors have no base class that is stable across its versions
            if isinstance(error, OSError) and error.errno:  # a problem on this machine, such as a full disk
                raise
            first_line = str(error).strip().partition("\n")[0]
            cause = f"could not be downloaded ({first_line}); try again"
        raise InputError(f"'{self.source}' {cause}.")


def pinned(source: str, revision: str | None) -> str:
    """A name for this revision of a model that needs no revision beside it: its folder in the Hub's cache."""
    if revision is None:
        return source
    location = Location(source, revision)
    location.fetch_the_rest()
    return str(location.folder)


def require_no_revision(source: str | Path, revision: str | None) -> None:
    require(revision is None, f"Only a model on the Hub has revisions, and '{source}' is not one; leave out revision.")
