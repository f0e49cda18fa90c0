"""A model and a cache, as EleutherAI's lm-evaluation-harness takes them.

Texts are tokenised and cut as the harness's own `hf` model does it, so the full cache gives that model's scores.
We have tested that only with local task files, on distilgpt2, for all three request types. No chat template is applied.

The context, including its question, is compressed before its last token is fed, so every scored token depends on the
compressed cache. A rolling perplexity has almost no context, so give `every` to a method that evicts only after the
prompt.
"""

import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from minigpt.cache.cache import Cache
from minigpt.cache.policy import Policy
from minigpt.data.tokenizer import Tokenizer
from minigpt.decoding import Sampler, require_finite
from minigpt.errors import InputError, require
from minigpt.kernels.reference import upcast
from minigpt.lab.perplexity import scoring_chunk
from minigpt.model import Model
from minigpt.report.terminal import with_progress
from minigpt.serving.generation import Decoding, steps_of
from minigpt.serving.request import feed, require_model, require_request
from minigpt.serving.stopping import before_stop

require(find_spec("lm_eval"), "The evaluation harness needs the lm_eval package; run: pip install lm_eval")

from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window  # noqa: E402

log = logging.getLogger(__name__)

Pair = tuple[list[int], list[int]]  # a context, and the continuation that is scored


class LM(TemplateLM):  # type: ignore[misc]
    """Give this to `lm_eval.simple_evaluate`. Every request runs on a new cache.

    `cache` and `options` are as for `model.new_cache`, or `cache` is an empty cache to copy.
    """

    def __init__(
        self, model: Model, tokenizer: Tokenizer, cache: str | Policy | Cache = "full", **options: Any
    ) -> None:
        super().__init__()
        require_model(model)
        is_made = isinstance(cache, Cache)
        self.empty = cache if isinstance(cache, Cache) else model.new_cache(cache, **options)
        require_request(model, [[0]], self.empty)
        require(self.empty.seen == 0 and not (is_made and options), "Give an empty cache, or a name and its options.")
        self.model = model
        self.own_tokenizer = tokenizer  # the harness would take one named `tokenizer` for a transformers tokenizer
        self.max_length = model.config.max_seq_len

    @property
    def eot_token_id(self) -> int:
        """The harness puts this token before a text that has no context. A character model gets a line break."""
        tokenizer = self.own_tokenizer
        named = [tokenizer.special_tokens.get(name, "") for name in ("bos_token", "eos_token")]
        candidates = [*map(tokenizer.backend.token_to_id, named), *self.model.config.eos_token_ids]
        return next((each for each in candidates if each is not None), tokenizer.backend.token_to_id("\n") or 0)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        (ids,) = self.own_tokenizer.encode_pieces([string])
        return ids if add_special_tokens is False else self.own_tokenizer.with_start(ids)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """The harness's `loglikelihood` tokenises each pair, and calls this."""
        pairs = [self._fitted(context, continuation) for _, context, continuation in requests]
        results = []
        shown = with_progress(pairs, "Scoring", not disable_tqdm)
        for context, choices in groupby(shown, key=lambda pair: pair[0]):  # a question's choices share one prefill
            cache = self._compressed(context)
            results += [self._score(context[-1:] + continuation, cache.fork()) for _, continuation in choices]
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        if getattr(self.empty.policy.unwrapped, "evict", "always") != "always":
            log.warning("A rolling task has almost no prompt, and this cache evicts only from one; add --every 16.")
        totals = []
        for request in with_progress(requests, "Scoring", not disable_tqdm):
            windows = get_rolling_token_windows(self.tok_encode(request.args[0]), self.eot_token_id, self.max_length, 1)
            total = 0.0
            for context, continuation in map(make_disjoint_window, windows):
                total += self._score(context[-1:] + continuation, self._compressed(context))[0]
            totals.append(total)
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        return [self._answer(*request.args) for request in with_progress(requests, "Generating", not disable_tqdm)]

    @torch.no_grad()
    def _compressed(self, context: list[int]) -> Cache:
        """A cache of all but the last token. A prefill reads everything, so it must not predict a scored token."""
        cache = self.empty.fork()
        cache.expect_prompt(max(1, len(context) - 1))
        if len(context) > 1:
            if cache.policy.warning_for(cache.prompt_length):  # its own words would differ for every length
                log.warning("Some contexts are too short for this cache to compress them.")
            feed(self.model, context[:-1], cache)
        return cache

    @torch.no_grad()
    def _score(self, ids: list[int], cache: Cache) -> tuple[float, bool]:
        """The log-probability of all `ids` after the first, and whether greedy decoding would write just those."""
        tokens = torch.tensor(ids, device=self.model.device)
        total = 0.0
        is_greedy = True
        start = 0
        while start < len(ids) - 1:
            size = scoring_chunk(cache) if cache.seen else 1  # with no context, the first token is the prompt
            targets = tokens[start + 1 : start + 1 + size]
            logits = self.model(tokens[None, start : start + len(targets)], cache)[0]  # (T, vocab_size)
            require_finite(logits)
            total += float(upcast(logits).log_softmax(dim=1).gather(1, targets[:, None]).sum())
            is_greedy = is_greedy and logits.argmax(dim=1).equal(targets)
            start += size
        return total, is_greedy

    def _answer(self, prompt: str, of_task: dict[str, Any]) -> str:
        settings = dict(normalize_gen_kwargs(of_task))
        stops = [each for each in settings.pop("until") if each]
        tokens = settings.pop("max_gen_toks")
        require(tokens < self.max_length, f"max_gen_toks is {tokens}, which fills the context; lower it in the task.")
        if not settings.pop("do_sample"):
            settings["temperature"] = 0
        how = Decoding(Sampler.of(self.model.config, **settings), stop=stops)
        context = self._cut(self.tok_encode(prompt), self.max_length - tokens)
        steps = steps_of(self.model, context[-1:], tokens, self._compressed(context), how, earlier=context[:-1])
        return before_stop(self.own_tokenizer.decode([step.token for step in steps], skip_special_tokens=True), stops)

    def _fitted(self, context: list[int], continuation: list[int]) -> Pair:
        """The continuation's last token is never fed, so it takes no room."""
        room = self.max_length + 1 - max(1, len(continuation))
        require(room > 0, f"An answer of {len(continuation)} tokens is longer than the model's context; shorten it.")
        return self._cut(context, room), continuation

    def _cut(self, context: list[int], room: int) -> list[int]:
        if len(context) > room:
            log.warning("Some requests don't fit the model's context of %d, and lose their start.", self.max_length)
        return context[-room:] or [self.eot_token_id]


def run_tasks(lm: LM, names: Sequence[str], limit: int | None, num_fewshot: int | None) -> dict[str, dict[str, Any]]:
    """Each task's metrics. A name is one of the harness's tasks or groups, or a YAML file that defines one."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    are_all_files = all(name.endswith((".yaml", ".yml")) for name in names)
    manager = TaskManager(include_defaults=not are_all_files)  # listing its own tasks takes seconds
    tasks: list[Any] = []
    for name in names:
        path = Path(name).expanduser()
        is_known = name in manager.all_tasks or path.is_file()
        require(is_known, f"{name} is neither a task of the harness nor a file; `lm_eval ls tasks` lists its tasks.")
        try:
            loaded = manager.load([str(path)])
        except Exception as error:  # YAML, Jinja and the datasets library each raise their own
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"The task {name} did not load ({cause}); check its definition and its data.") from None
        tasks += list(loaded["groups"].values())[:1] or loaded["tasks"].values()  # a group holds its tasks
    settings = {"limit": limit, "num_fewshot": num_fewshot, "log_samples": False, "bootstrap_iters": 1000}
    try:
        with redirect_stdout(sys.stderr):  # it prints its progress
            return dict(simple_evaluate(lm, tasks=tasks, task_manager=manager, **settings)["results"])
    except InputError:
        raise
    except ValueError as error:  # such as too few documents for the examples, or a task that runs generated code
        raise InputError(f"The harness stopped ({error}); check the task's definition and --num-fewshot.") from None
