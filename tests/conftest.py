import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from helpers import TINY_RUN
from minigpt.cli.main import main
from minigpt.data.sources import python_reference

# `--device auto` means the CPU in every test and in its subprocesses, so that a GPU or a Mac gives the same results.
# `make test-device` names another device, for the files that are written to run on one.
if not os.environ.setdefault("MINIGPT_DEVICE", "cpu").startswith("cuda"):
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MINIGPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "corpus.txt"
    path.write_text("The " + python_reference()[:20_000], encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def data_file():
    def find(name):
        path = Path(os.environ.get("MINIGPT_DATA", "")) / name
        if not path.is_file():
            pytest.skip(f"{name} is not in the folder that MINIGPT_DATA names")
        return path

    return find


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *words, status=2):
        """One line of error, which holds all of `words`."""
        errors = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert (self.status, len(errors)) == (status, 1), self.err
        assert self.err.endswith(errors[0] + "\n")
        assert all(str(word) in errors[0] for word in words), errors[0]
        return True


@pytest.fixture
def cli(capsys):
    """Run `minigpt ...` in this process. Any exception that would be a traceback fails the test."""

    def run(*args):
        capsys.readouterr()
        try:
            main([str(arg) for arg in args])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def half_done(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("half") / "run"
    main(list(map(str, ["train", "--data", corpus, "--out", folder, *TINY_RUN, "--stop-after", 5, "--json"])))
    return folder


@pytest.fixture
def run(half_done, tmp_path):
    return shutil.copytree(half_done, tmp_path / "run")
