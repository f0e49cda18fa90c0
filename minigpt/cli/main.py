"""The `minigpt` command."""

import sys
from collections.abc import Sequence
from importlib import import_module

from minigpt.cli.parsing import command
from minigpt.errors import InputError

OPENING = """\
Train and run a small GPT or Llama, and see what its attention and its key-value (KV) cache do.

Examples:
  minigpt infer --model mla --prompt "ROMEO:"
  minigpt train --data my_book.txt --out runs/book
  minigpt compare --sizes
"""

# name -> (module and function in minigpt.cli, what it does)
COMMANDS = {
    "train": ("train:main", "train a model on your text"),
    "infer": ("infer:main", "generate text, and watch the KV cache grow"),
    "batch": ("batch:main", "answer a file of prompts together, with continuous batching"),
    "zoo": ("zoo:main", "list the trained models that ship with the package"),
    "compare": ("compare:main", "train attention variants side by side, or list the cache sizes of large models"),
    "convert": ("convert:main", "turn a trained model's attention into MLA, for a smaller cache"),
    "eval perplexity": ("evaluate:perplexity", "measure how well a model predicts a text with a given cache"),
    "eval passkey": ("evaluate:passkey", "hide a passkey in a long text, and test whether the model recalls it"),
    "eval sweep": ("sweep:main", "rank cache methods at several budgets, on the same samples of several tasks"),
    "eval harness": ("evaluate:harness", "run tasks of lm-evaluation-harness with a given cache"),
    "export hf": ("export:hf", "save a model in the format of Hugging Face transformers"),
    "export gguf": ("export:gguf", "save a Llama-shaped model for llama.cpp"),
    "export coreml": ("coreml:export", "convert a model for Apple's Neural Engine"),
    "coreml run": ("coreml:run", "generate text with a Core ML export"),
    "coreml verify": ("coreml:verify", "compare an export's logits with PyTorch's"),
    "coreml lint": ("coreml:lint", "check an export against the Neural Engine's rules"),
    "course copy": ("course:copy", "copy the course's notebooks into a folder"),
    "course grade": ("course:grade", "run students' notebooks, and list the exercises that pass"),
    "bench decode": ("bench:decode", "compare decode speed with transformers and llama.cpp"),
    "bench methods": ("bench:methods", "compare cache methods in one pool: speed, requests held and needles found"),
    "bench prefill": ("bench:prefill", "compare prefill speed with transformers"),
    "bench batch": ("bench:batch", "compare continuous batching with one request at a time"),
    "bench speculate": ("bench:speculate", "compare speculative decoding with plain decoding"),
    "bench train": ("bench:train", "compare training time and loss with nanoGPT's recipe"),
    "bench kernels": ("bench_kernels:main", "check and time the Triton kernels, or compile them without a GPU"),
    "bench gpu": ("bench:gpu", "run every check and timing on an NVIDIA GPU, and write a report"),
}


def main(argv: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if argv is None else argv)
    with command():
        for name, (target, _) in COMMANDS.items():
            words = name.split()
            if args[: len(words)] == words:
                module, function = target.split(":")
                getattr(import_module(f"minigpt.cli.{module}"), function)(args[len(words) :], f"minigpt {name}")
                return

        group = [name for name in COMMANDS if name.split()[:1] == args[:1]] or list(COMMANDS)
        if args and args[-1] not in ("-h", "--help"):
            raise InputError(f"'{' '.join(args[:2])}' is not a command; choose one of: {', '.join(group)}.")
        if len(group) == len(COMMANDS):
            print(OPENING)
        print("Commands (add --help to one for its examples and flags):")
        for name in group:
            print(f"  {name:<17}{COMMANDS[name][1]}")
