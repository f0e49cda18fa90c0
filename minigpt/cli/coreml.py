"""`minigpt export coreml`, and `minigpt coreml run`, `verify` and `lint`."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from minigpt.cli.export import ExportOptions
from minigpt.cli.options import PromptOptions, SamplingOptions
from minigpt.cli.parsing import parse
from minigpt.coreml_export.manifest import Manifest, PartPaths
from minigpt.coreml_export.settings import ComputeUnits, Settings
from minigpt.errors import RunError, require, require_number
from minigpt.report.terminal import one_line, print_json, print_table, printable
from minigpt.system.files import require_vacant

if TYPE_CHECKING:
    from minigpt.coreml_export.runner import Runner
    from minigpt.data.tokenizer import Tokenizer
    from minigpt.model import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CoreMLExportOptions(ExportOptions):
    """Convert a model to Core ML for Apple's Neural Engine, and check the saved package against PyTorch.

    Examples:
      minigpt export coreml --model gqa --out gqa-coreml
      minigpt export coreml --model runs/book --out book-coreml --context 128 --body-bits 8

    Common flags:
      --model MODEL   A name from `minigpt zoo`, a model's folder or a Hugging Face Hub id.
      --out FOLDER    The folder to create.
      --context N     How many tokens the exported cache holds.
      --body-bits N   Compress the weights of the transformer blocks to 8, 6 or 4 bits.
    """

    cache: str = "full"
    """Only the full cache can be exported."""
    verify: bool = True
    """After exporting, compare the saved package's logits with PyTorch's."""
    json: bool = False
    """Print one JSON object and nothing else."""
    settings: Settings = field(default_factory=Settings)


@dataclass(frozen=True)
class LintOptions:
    """Check a Core ML export against the Neural Engine's rules, and exit with status 1 if it breaks one.

    Examples:
      minigpt coreml lint gqa-coreml
      minigpt coreml lint gqa-coreml --json

    Common flags:
      PATH     The folder that `minigpt export coreml` wrote.
      --json   Print the findings as JSON.
    """

    folder: Positional[Path]
    """The folder that `minigpt export coreml` wrote."""
    json: bool = False
    """Print one JSON object and nothing else."""


@dataclass(frozen=True)
class RunnerOptions(LintOptions):
    compute_units: ComputeUnits = "CPU_AND_NE"
    """The hardware that Core ML may use on a Mac. NE is the Neural Engine, on which some models with state are
    reported to fail; try CPU_AND_GPU then. The NumPy evaluator ignores this flag."""
    parts: PartPaths = field(default_factory=PartPaths)

    def runner(self) -> "Runner":
        from minigpt.coreml_export.runner import Runner

        runner = Runner(self.folder, self.parts, self.compute_units)
        if not runner.on_core_ml:
            log.info("Core ML needs macOS 15 or later, so the NumPy evaluator stands in. Its speed is not a Mac's.")
        return runner


@dataclass(frozen=True)
class VerifyOptions(RunnerOptions):
    """Compare a Core ML export's logits with PyTorch's, and exit with status 1 if they differ too much.

    Examples:
      minigpt coreml verify gqa-coreml
      minigpt coreml verify book-coreml --model runs/book --tolerance 0.02
      minigpt coreml verify gqa-coreml --compute-units CPU_AND_GPU --head gqa-6bit/head.mlpackage

    Common flags:
      PATH            The folder that `minigpt export coreml` wrote.
      --model MODEL   The model that was exported, if it has moved since.
      --tolerance X   The largest error allowed, as a fraction of the logits' range.
    """

    model: str | None = None
    """The model that was exported, if it has moved."""
    revision: str | None = None
    """With a Hub id: the branch, tag or commit to load. Default: main."""
    tolerance: float | None = None
    """The largest error allowed, as a fraction of the logits' range. Default: 0.01, or more below 16 bits."""


@dataclass(frozen=True)
class RunOptions(RunnerOptions):
    """Generate text with a Core ML export, using Core ML on a Mac and a NumPy evaluator elsewhere.

    Examples:
      minigpt coreml run gqa-coreml --prompt "ROMEO:"
      minigpt coreml run gqa-coreml --prompt "ROMEO:" --max-new-tokens 40 --temperature 0
      minigpt coreml run gqa-coreml --compute-units CPU_AND_GPU --body gqa-coreml/body_0.mlmodelc

    Common flags:
      PATH                 The folder that `minigpt export coreml` wrote.
      --prompt TEXT        The text to continue.
      --max-new-tokens N   The most tokens to generate.
      --temperature X      How random the choice of token is. 0 always takes the likeliest.

    An export is made of parts, and a body is a part that holds transformer blocks. On a Mac, `run` and `verify`
    compile each part's .mlpackage, and keep the result next to it as an .mlmodelc.
    """

    input: PromptOptions = field(default_factory=PromptOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)


def export(args: Sequence[str], prog: str) -> None:
    options = parse(CoreMLExportOptions, args, prog)
    require(options.cache == "full", f"The {options.cache} cache can't be exported; use --cache full.")
    options.settings.check()
    require_vacant(options.out)
    from minigpt.checkpoint.hub import pinned
    from minigpt.checkpoint.load import load
    from minigpt.coreml_export.convert import weight_bytes
    from minigpt.coreml_export.export import export

    source = pinned(options.model, options.revision)  # so that `verify` later loads the same commit
    model, tokenizer = load(source, mla_decode="absorbed")
    source = str(Path(source).resolve()) if Path(source).is_dir() else source
    manifest = export(model, tokenizer, options.out, source, options.settings)
    parts = manifest.parts
    sizes = {part.path: weight_bytes(options.out / part.path) for part in parts}
    result = {"out": str(options.out), "context": manifest.context, "chunk": manifest.chunk, "bytes": sizes}
    if not options.json:
        print_table(["part", "bits", "MB"], [(part.path, part.bits, f"{sizes[part.path] / 1e6:.1f}") for part in parts])
        print(one_line(f"Wrote {options.out}, with a context of {manifest.context} and chunks of {manifest.chunk}."))
    if options.verify:
        _verify(VerifyOptions(options.out, options.json), model, tokenizer, result)
    elif options.json:
        print_json(result)


def verify(args: Sequence[str], prog: str) -> None:
    options = parse(VerifyOptions, args, prog)
    require_number("tolerance", options.tolerance, ends="()")
    manifest = Manifest.read(options.folder, options.parts)
    source = options.model or manifest.source
    is_lost = Path(source).is_absolute() and not Path(source).exists()
    require(not is_lost, f"The model that was exported is not at {source}; say where it is with --model.")
    from minigpt.checkpoint.load import load

    model, tokenizer = load(source, revision=options.revision, mla_decode="absorbed")
    _verify(options, model, tokenizer, {})


def _verify(options: VerifyOptions, model: "Model", tokenizer: "Tokenizer", result: dict[str, Any]) -> None:
    from minigpt.coreml_export.verify import verify

    log.info("Verifying the saved package against PyTorch.")
    runner = options.runner()
    verdict = verify(runner, model, tokenizer, options.tolerance)
    finding = (
        f"the largest logit error is {verdict.error:.2%} of their range; the tolerance is {verdict.tolerance:.2%}."
    )
    if options.json:
        print_json(result | {"engine": runner.engine} | asdict(verdict))
    else:
        print(
            f"Over {verdict.tokens} tokens on {runner.engine}: {verdict.top_token_agreement:.1%} of top tokens agree, "
            f"KL {verdict.kl_divergence:.2g}, loss {verdict.loss:.3f} against PyTorch's {verdict.pytorch_loss:.3f}."
        )
    if not verdict.passed:
        raise RunError(f"Verification of {options.folder} failed: {finding}")
    if not options.json:
        print(f"Verified: {finding}")


def run(args: Sequence[str], prog: str) -> None:
    options = parse(RunOptions, args, prog)
    manifest = Manifest.read(options.folder, options.parts)
    from minigpt.checkpoint.tokenizer_files import read_tokenizer
    from minigpt.coreml_export.runner import require_prompt
    from minigpt.report.tokens import speed_summary
    from minigpt.serving.transcript import Transcript

    tokenizer = read_tokenizer(options.folder)
    prompt = options.input.encode(tokenizer)
    require_prompt(manifest, prompt)
    sample = options.sampling.sampler(manifest.config)
    runner = options.runner()

    transcript = Transcript(tokenizer, prompt)
    for token, seconds, stop in runner.generate(prompt, options.sampling.max_new_tokens, sample):
        text = transcript.add(token, seconds, stop)
        if not options.json:
            print(printable(text), end="\n" if stop else "", flush=True)
    if transcript.stop == "context":
        log.warning("Stopped: the context of %d tokens is full; export with a larger --context.", manifest.context)
    if options.json:
        print_json(transcript.result() | {"engine": runner.engine})
    else:
        print(f"\n{speed_summary(transcript.result())}")


def lint(args: Sequence[str], prog: str) -> None:
    options = parse(LintOptions, args, prog)
    manifest = Manifest.read(options.folder)
    from minigpt.coreml_export.apple import has_core_ml, placement
    from minigpt.coreml_export.lint import Finding, lint

    findings = lint(options.folder)
    if has_core_ml():
        for part in (*manifest.bodies, manifest.head):
            findings.append(Finding("note", part.path, "compute plan", str(placement(options.folder / part.path))))
    errors = sum(finding.level == "error" for finding in findings)
    if options.json:
        print_json({"errors": errors, "findings": [asdict(finding) for finding in findings]})
    else:
        print_table(["level", "part", "rule", "detail"], [asdict(finding).values() for finding in findings])
        print(f"{errors} errors.")
        if not has_core_ml():
            print("Only macOS 15 or later can show which operations run on the Neural Engine, and how fast.")
    if errors:
        raise RunError(f"{options.folder} breaks {errors} of the Neural Engine's rules.")
