import json
import sys

import pytest

import minigpt
from helpers import TINY_RUN, start_script

pytestmark = pytest.mark.slow


def torchrun(*flags, script="train.py"):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    process = start_script(*launcher, script, *flags, "--device", "cpu", "--json", text=True)
    out, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return json.loads(out)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_two_processes_stop_resume_and_reach_the_weights_of_one(cli, corpus, tmp_path, optimizer):
    flags = ["--data", corpus, *TINY_RUN, "--accumulation", 2, "--optimizer", optimizer]
    alone = cli("train", *flags, "--device", "cpu", "--out", tmp_path / "one", "--json").json
    assert torchrun(*flags, "--out", tmp_path / "two", "--stop-after", 4)["steps"] == 4
    assert torchrun("--out", tmp_path / "two", "--resume")["val_loss"] == pytest.approx(alone["val_loss"], abs=1e-4)
    # By norm, since Adam turns the rounding of a gradient near 0 into a visible step of that one weight.
    one, two = (minigpt.load(tmp_path / name)[0].state_dict() for name in ("one", "two"))
    assert max((two[name] - weight).norm() / weight.norm() for name, weight in one.items()) < 5e-4


WITHOUT_BALANCING = """
import runpy
from minigpt.training import balancing

balancing.WEIGHT = 0
runpy.run_path("train.py", run_name="__main__")
"""


def test_experts_and_deltanet_train_in_two_processes_when_some_experts_get_no_tokens(
    cli, corpus, tmp_path, monkeypatch
):
    """Each process balances its own rows, so only without that loss do two processes equal one."""
    (tmp_path / "script.py").write_text(WITHOUT_BALANCING)
    monkeypatch.setattr("minigpt.training.balancing.WEIGHT", 0)
    shape = ["--n-experts", 40, "--experts-per-token", 1, "--layer-pattern", "deltanet", "global", "--seq-len", 8]
    flags = ["--data", corpus, *TINY_RUN[:-1], 4, *shape, "--accumulation", 2]
    alone = cli("train", *flags, "--out", tmp_path / "one", "--json").json
    together = torchrun(*flags, "--out", tmp_path / "two", script=tmp_path / "script.py")
    assert together["val_loss"] == pytest.approx(alone["val_loss"], abs=1e-4)


COUNT_THREADS = """
import glob, os, sys
from minigpt.cli.train import parse_options

with parse_options(sys.argv[1:]).open_run() as run:
    list(run.steps())
if os.environ["RANK"] == "0":
    print(sum("gloo" in open(path).read() for path in glob.glob("/proc/self/task/*/comm")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_no_thread_of_the_process_group_is_left_to_abort_the_exit(corpus, tmp_path):
    (script := tmp_path / "count.py").write_text(COUNT_THREADS)
    assert torchrun("--data", corpus, *TINY_RUN, "--out", tmp_path / "run", script=script) == 0
