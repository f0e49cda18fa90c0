"""The stages of project 1. Each draws its own shapes, and weights so large that any mistake shows in the result."""

import io
import random
import string
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt import Config, Model, Tokenizer
from minigpt.course.checks.rope import complex_rope
from minigpt.course.exercises import Exercise, Hint
from minigpt.course.hints import CountWork, expect, expect_close
from minigpt.course.weights import Layer, Weights, load_weights, rotate, weights_of
from minigpt.lab.conformance import held_bytes

TOLERANCE = 2e-3  # float32's rounding is far below this, and a mistake is far above it
CHARACTERS = string.ascii_lowercase + " <>"
CHAT_TEMPLATE = "{% for message in messages %}<{{ message.content }}>{% endfor %}"
TOKEN_AXES = ("sequence", "token", "channel")
HEAD_AXES = ("sequence", "head", "token", "channel")
LONG = 200  # cached tokens, where work is counted
SPARE_WORK = 6  # a step may do so many times the multiplications that it needs, which leaves room for copies

Step = Callable[[Tensor, Any], Tensor]  # (new tokens, cache) -> their outputs


@Exercise
def rms_norm(answer: Any) -> None:
    x = 1 + torch.randn(2, 3, random.randint(8, 16))
    weight = 1 + torch.randn(x.size(2))
    eps = random.uniform(0.2, 0.5)
    mistakes = {
        "the result is not multiplied by `weight`.": _norm(x, torch.ones_like(weight), eps),
        "`eps` is missing. Add the one that you are given to the mean square.": _norm(x, weight, 0),
        "RMSNorm does not subtract the mean.": F.layer_norm(x, weight.shape, weight, eps=eps),
    }
    otherwise = "divide each token's vector by the root of its own mean square plus `eps`, and multiply by `weight`."
    _expect_same(answer.rms_norm(x.clone(), weight, eps), _norm(x, weight, eps), TOKEN_AXES, otherwise, mistakes)


@Exercise
def mlp(answer: Any) -> None:
    layer = _random_model("gqa").layers[0]
    x = torch.randn(2, 3, layer["up_proj"].size(1))
    swapped = layer | {"gate_proj": layer["up_proj"], "up_proj": layer["gate_proj"]}
    mistakes = {"SiLU goes on the gate's projection, and you put it on the other.": _swiglu(x, swapped)}
    otherwise = "the MLP is down_proj applied to silu(gate_proj x) times up_proj x."
    _expect_same(answer.mlp(x.clone(), layer), _swiglu(x, layer), TOKEN_AXES, otherwise, mistakes)


@Exercise
def rope(answer: Any) -> None:
    expect(all(each is not rotate for each in vars(answer).values()), "`rotate` is our own RoPE. Write that yourself.")
    x = torch.randn(2, 3, 5, random.choice([8, 12, 16]))
    positions = random.randint(3, 40) + torch.arange(5)
    base = random.uniform(50, 500)
    neighbours = torch.arange(x.size(3)).view(-1, 2).T.flatten()  # 0, 2, 4, ..., 1, 3, 5, ...
    mistakes = {
        "you paired neighbouring channels. Channel i goes with channel i + D/2.": (
            complex_rope(x[..., neighbours], positions, base)[..., neighbours.argsort()]
        ),
        "your pairs turn clockwise. Check the signs of the sines.": complex_rope(x, -positions, base),
        "you counted from 0. Use the `positions` given.": complex_rope(x, torch.arange(5), base),
        "your base is always 10,000. Use the `base` given.": complex_rope(x, positions, 10_000),
        "your exponent is -i/D, and should be -2i/D.": complex_rope(x, positions, base**0.5),
    }
    actual = answer.rope(x.clone(), positions, base)
    otherwise = "channels i and i + D/2 should be rotated together, by the position times base ** (-2i / D)."
    _expect_same(actual, complex_rope(x, positions, base), HEAD_AXES, otherwise, mistakes)
    expect(actual.dtype == x.dtype, f"the numbers are right, but they are {actual.dtype}. Use `.to(x.dtype)`.")


@Exercise
def attend(answer: Any) -> None:
    total = random.randint(7, 12)
    width = random.choice([8, 12])
    scale = random.uniform(0.5, 0.9)
    for heads, kv_heads, new in ((3, 3, total), (3, 3, 4), (6, 2, total), (6, 3, 1), (4, 1, 3)):
        query = torch.randn(2, heads, new, width)
        keys = torch.randn(2, kv_heads, total, width)
        values = torch.randn(2, kv_heads, total, width + 2)
        attention = partial(_attention, query, keys, values)
        tiled_keys, tiled_values = (each.repeat(1, heads // kv_heads, 1, 1) for each in (keys, values))
        mistakes = {
            "the queries see later tokens. The causal mask is missing.": attention(scale, first=total),
            "your mask takes the queries for the first T tokens, and they are the last T.": attention(scale, first=0),
            "your mask hides each query's own token.": attention(scale, first=total - new - 1),
            "you scaled by 1 / √D. Use the `scale` given, which MLA will need.": attention(width**-0.5),
            "you divided the scores by `scale`. Multiply them by it.": attention(1 / scale),
            "the scores are not multiplied by `scale`.": attention(1),
            "query head h reads KV head h % G, and should read h // (H / G).": (
                _attention(query, tiled_keys, tiled_values, scale)
            ),
        }
        actual = answer.attend(query.clone(), keys.clone(), values.clone(), scale)
        otherwise = "query t should average the values of tokens 0 to S - T + t, by the softmax of its scaled scores."
        case = f"H = {heads}, G = {kv_heads}, T = {new} and S = {total}"
        _expect_same(actual, attention(scale), HEAD_AXES, otherwise, mistakes, case)


@Exercise
def kv_cache(answer: Any) -> None:
    chunks = _random_chunks()
    total = sum(chunks)
    caches = [answer.KVCache(total), answer.KVCache(total)]
    contents = [[torch.randn(2, 3, total, width) for width in (6, 4)] for _ in caches]
    earlier: dict[int, list[Tensor]] = {}  # holding on to these keeps their addresses from being used again
    start = 0
    for size in chunks:
        stop = start + size
        for index, (cache, tensors) in enumerate(zip(caches, contents, strict=True)):
            length = getattr(cache, "length", None)
            expect(length == start, f"after {start} tokens, the cache's `length` is {length}.")
            stored = cache.append(*(each[:, :, start:stop].clone() for each in tensors))
            expect(isinstance(stored, list | tuple) and len(stored) == 2, "given two tensors, `append` returns two.")
            for actual, each in zip(stored, tensors, strict=True):
                shape = getattr(actual, "shape", None)
                expect(shape != each.shape or stop == total, "`append` returned the unused slots too. Slice them off.")
                otherwise = "`append` should return all of this cache's tokens so far. Do two caches share a buffer?"
                _expect_same(actual, each[:, :, :stop], HEAD_AXES, otherwise, case=f"{size} tokens after {start}")
            for before, now in zip(earlier.setdefault(index, list(stored)), stored, strict=True):
                hint = "`append` copies the old tokens, as torch.cat does. Write into one buffer, and return a slice."
                expect(before.data_ptr() == now.data_ptr(), hint)
        start = stop
    (halves,) = answer.KVCache(4).append(torch.ones(1, 1, 2, 4, dtype=torch.float16))
    expect(halves.dtype == torch.float16, "the buffer must have the dtype of the tensor given, as `new_empty` does.")
    try:
        caches[0].append(*(each[:, :, :1] for each in contents[0]))
    except ValueError:
        return
    raise Hint("a full cache took one more token. Raise a ValueError.")


@Exercise
def grouped_attention(answer: Any) -> None:
    for kind in ("mha", "gqa", "mqa"):
        model = _random_model(kind)
        config = model.config
        layer = model.layers[0]
        mistakes = {
            "the scale should be 1 / √D, with D = config.head_dim.": _with_scale(layer, config, config.d_model**-0.5),
            "the scores are not scaled. Pass 1 / √D to `attend`.": _with_scale(layer, config, 1),
        }
        otherwise = "project, split into heads, rotate the queries and keys, append, attend, join the heads, project."
        _expect_attention(answer, partial(_layer_step, answer, model), model, otherwise, mistakes)


@Exercise
def forward(answer: Any) -> None:
    for kind in ("mha", "gqa", "mqa"):
        _expect_logits(answer, _random_model(kind))


@Exercise
def cache_saves_work(answer: Any) -> None:
    model = _random_model("gqa")
    config = model.config
    hint = "Store each token's G keys and G values, before any are repeated for the query heads, and nothing else."
    _expect_bytes(answer, model, 2 * config.n_kv_heads * config.head_dim, hint)

    needed = 2 * config.n_heads * config.head_dim  # for a score and for a value, in each head
    work = _model_work(answer, model)
    expect(
        work <= SPARE_WORK * needed,
        f"a decoding step does {work:,.0f} operations for each cached token and layer, where attention needs "
        f"{needed}. Only the new token should go through the projections and the MLP.",
    )


@Exercise
def mla_expanded(answer: Any) -> None:
    model = _random_model("mla")
    otherwise = "a head's key is U c followed by the rotary key, and its value is V c. Check each split's order."
    step = partial(_layer_step, answer, model, absorbed=False)
    _expect_attention(answer, step, model, otherwise, _mla_mistakes(model))


@Exercise
def mla_absorbed(answer: Any) -> None:
    model = _random_model("mla")
    config = model.config
    otherwise = "attend with the query Uᵀ q and its rotary part, over the latents. Then apply V to the result."
    absorbed = partial(_layer_step, answer, model, absorbed=True)
    _expect_attention(answer, absorbed, model, otherwise, _mla_mistakes(model))

    x = torch.randn(1, LONG + 1, config.d_model)
    needed = _absorbed_work(config)
    work = _work_for_each_cached_token(absorbed, x, answer.KVCache)
    expect(
        work <= SPARE_WORK * needed,
        f"the absorbed form does {work:,.0f} operations for each cached token, and needs {needed}. It still rebuilds "
        "keys or values: apply U to the query, and V to the weighted sum of the latents.",
    )
    work = _work_for_each_cached_token(partial(absorbed, absorbed=False), x, answer.KVCache)
    hint = "with absorbed=False, no keys and values are rebuilt. Write both forms, and store only what they share."
    expect(work >= model.layers[0]["kv_b_proj"].numel(), hint)


@Exercise
def mla_model(answer: Any) -> None:
    model = _random_model("mla")
    config = model.config
    _expect_logits(answer, model)
    hint = "Store only each token's latent and its one rotary key, which all heads share."
    _expect_bytes(answer, model, config.values_per_layer, hint)
    hint = "`forward` decodes in the expanded form. Use the absorbed one when T is 1."
    expect(_model_work(answer, model) <= SPARE_WORK * _absorbed_work(config), hint)


@Exercise
def sample(answer: Any) -> None:
    order = torch.arange(5).roll(random.randint(1, 4))  # so that a token's id is never its rank
    logits = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05]).log()
    both = torch.stack([logits[order], logits[order].roll(1)])
    hint = "at temperature 0, return the likeliest token of each row, as a tensor of shape (B,)."
    expect_close(answer.sample(both.clone(), 0.0, 1.0), both.argmax(dim=1), hint)

    def shares(temperature: float, kept: int) -> Tensor:
        return F.pad((logits[:kept] / temperature).softmax(dim=0), (0, 5 - kept))[order]

    # At temperature 0.5 the likeliest two tokens hold 88%, and at temperature 1 it takes three to reach 80%.
    for temperature, top_p, kept in ((1.0, 1.0, 5), (0.5, 1.0, 5), (1.0, 0.8, 3), (1.0, 0.5, 2), (0.5, 0.8, 2)):
        drawn = answer.sample(logits[order].repeat(20_000, 1), temperature, top_p)
        is_ids = isinstance(drawn, Tensor) and drawn.shape == (20_000,) and not drawn.is_floating_point()
        expect(is_ids, "return one token id for each row, as an integer tensor of shape (B,).")
        expected = shares(temperature, kept)
        mistakes = {
            "you always take the likeliest token. Do so only at temperature 0.": shares(1, 1),
            "the temperature has no effect. Divide the logits by it.": shares(1, kept),
            "you multiplied the logits by the temperature. Divide them by it.": shares(1 / temperature, kept),
            "`top_p` has no effect.": shares(temperature, 5),
            "the token that takes the sum past `top_p` should stay.": shares(temperature, kept - 1),
            "you keep one token too many. Apply the temperature first, and then `top_p`.": (
                shares(temperature, min(5, kept + 1))
            ),
            "you return ranks. Turn them back into token ids.": expected.sort(descending=True).values,
        }
        actual = drawn.bincount(minlength=5) / len(drawn)
        otherwise = "the tokens are not drawn as often as they should be."
        case = f"temperature {temperature} and top_p {top_p}, in the share of the draws"
        _expect_same(actual, expected, ("token",), otherwise, mistakes, case, tolerance=0.02)  # over 5 standard errors


@Exercise
def generate(answer: Any) -> None:
    for kind in ("gqa", "mla"):
        model = _random_model(kind)
        chunk_size = random.randint(4, 6)
        prompt = torch.randint(len(CHARACTERS), (2 * chunk_size + 3,)).tolist()
        count = random.randint(8, 12)
        with mock.patch.object(answer, "forward", wraps=answer.forward) as watched:
            tokens = answer.generate(model, list(prompt), count, 0.0, 1.0, chunk_size)
        is_ids = isinstance(tokens, list) and all(isinstance(token, int) for token in tokens)
        expect(is_ids, "return a list of Python ints.")
        expect(tokens[: len(prompt)] != prompt, "return only the new tokens, without the prompt.")
        expect(len(tokens) == count, f"max_new_tokens is {count}, and you returned {len(tokens)} tokens.")

        fed = [(call.args[1] if call.args[1:] else call.kwargs["ids"]).size(1) for call in watched.call_args_list]
        calls = f"for a prompt of {len(prompt)} tokens and chunks of {chunk_size}, `forward` got {fed} tokens."
        expect(sum(fed) <= len(prompt) + count, f"{calls} Keep the caches, and feed each token only once.")
        expect(fed and max(fed) == chunk_size, f"{calls} Prefill the prompt in chunks of `chunk_size`.")
        _expect_likeliest(model, prompt, tokens)

        stop = tokens[count // 2]
        ending = replace(model, config=replace(model.config, eos_token_ids=(len(CHARACTERS) - 1 - stop, stop)))
        expected = tokens[: min(tokens.index(each) for each in ending.config.eos_token_ids if each in tokens)]
        actual = answer.generate(ending, list(prompt), count, 0.0, 1.0, chunk_size)
        expect(actual != tokens[: len(expected) + 1], "leave the token that ends the text out of the result.")
        expect(actual == expected, "stop at the first token that is any of config.eos_token_ids.")

        drawn = [answer.generate(model, list(prompt), count, 50.0, top_p, chunk_size) for top_p in (1.0, 1e-6)]
        expect(drawn[0] != tokens and drawn[1] == tokens, "hand `temperature` and `top_p` to `sample`.")


@Exercise
def reply(answer: Any) -> None:
    plain = _random_model("gqa")
    chatting = replace(plain, tokenizer=replace(plain.tokenizer, chat_template=CHAT_TEMPLATE))
    text = "".join(random.choices(string.ascii_lowercase, k=12))
    for model, prompt in ((plain, text), (chatting, f"<{text}>")):
        with mock.patch.object(answer, "generate", wraps=answer.generate) as watched:
            actual = answer.reply(model, text, 10, 0.0, 1.0)
        expect(watched.called, "`reply` should call your `generate`.")
        call = watched.call_args
        given = model.tokenizer.decode(call.args[1] if call.args[1:] else call.kwargs["prompt"])
        hint = "Use `encode_chat` if the tokenizer has a `chat_template`, and otherwise `encode`."
        expect(given == prompt, f"the model was given {given!r}, and should get {prompt!r}. {hint}")
        expect(isinstance(actual, str) and len(actual) == 10, f"return the text of the 10 new tokens, not {actual!r}.")
        _expect_likeliest(model, model.tokenizer.encode(prompt), model.tokenizer.encode(actual))


@Exercise
def main(answer: Any) -> str:
    model = load_weights("mla")
    text = random.choice(["ROMEO:\nWhat", "JULIET:\nGood", "KING HENRY:\nMy", "First Citizen:\nWe"])
    arguments = [text, "--model", "mla", "--max-new-tokens", "40", "--temperature", "0", "--top-p", "1"]
    try:
        with redirect_stdout(io.StringIO()) as output:
            answer.main(arguments)
    except SystemExit:
        raise Hint(f"`main` refused the arguments {arguments}. Does it hand them to `parse_args`?") from None
    printed = output.getvalue().removesuffix("\n")
    expect(len(printed) == 40, f"`main` should print only the reply, which has 40 characters. It printed {printed!r}.")
    _expect_likeliest(model, model.tokenizer.encode(text), model.tokenizer.encode(printed))
    with mock.patch.object(answer, "reply", return_value="") as watched, redirect_stdout(io.StringIO()):
        answer.main(arguments[:3])
    expect(watched.called, "`main` should call your `reply`.")
    defaults = [*watched.call_args.args, *watched.call_args.kwargs.values()]
    expect(all(each in defaults for each in (100, 0, 1)), "the defaults are 100 new tokens, temperature 0 and top-p 1.")
    return f"Through your file, the zoo's mla model continues {text!r} with {printed!r}."


def _expect_same(
    actual: Any,
    expected: Tensor,
    axes: Sequence[str],
    otherwise: str,
    mistakes: Mapping[str, Tensor] | None = None,
    case: str = "",
    tolerance: float = TOLERANCE,
) -> None:
    """As `expect_close`, but the hint also gives the first number that differs."""
    try:
        expect_close(actual, expected, otherwise, mistakes, tolerance)
    except Hint as hint:
        lines = [str(hint), *([f"This was with {case}."] if case else [])]
        if isinstance(actual, Tensor) and actual.shape == expected.shape:
            is_right = (actual - expected).abs() <= tolerance
            index = tuple((~is_right).nonzero()[0].tolist())
            place = ", ".join(f"{axis} {at}" for axis, at in zip(axes, index, strict=True))
            lines.append(f"The first difference is at {place}: {actual[index]:.4f} should be {expected[index]:.4f}.")
        raise Hint("\n".join(lines)) from None


def _expect_attention(answer: Any, step: Step, model: Weights, otherwise: str, layers: Mapping[str, Layer]) -> None:
    """In one pass, and then in chunks. `layers` maps a hint to the weights that would have its mistake's effect."""
    config = model.config
    layer = model.layers[0]
    chunks = _random_chunks()
    x = torch.randn(2, sum(chunks), config.d_model)
    positions = torch.arange(sum(chunks))
    attention = partial(_whole_attention, x)
    expected = attention(layer, config, positions)

    mistakes = {hint: attention(wrong, config, positions) for hint, wrong in layers.items()} | {
        "nothing is rotated. Apply RoPE to the queries and the keys.": attention(layer, config, 0 * positions),
        "your base is always 10,000. Use config.rope_base.": (
            attention(layer, replace(config, rope_base=10_000), positions)
        ),
    }
    if config.attention == "mla":
        mistakes |= {
            "the latent is not normalised. Apply kv_a_layernorm.": attention(layer, config, positions, None),
            "the latent's norm has an eps of 1e-6, whatever config.norm_eps is.": (
                attention(layer, config, positions, config.norm_eps)
            ),
        }
    actual = step(x.clone(), answer.KVCache(sum(chunks)))
    _expect_same(actual, expected, TOKEN_AXES, otherwise, mistakes, f"{_describe(config)}, in one pass")

    sizes = torch.tensor(chunks)
    mistakes = {
        "each chunk's positions start at 0. They should start at the cache's length.": (
            attention(layer, config, torch.cat([torch.arange(size) for size in chunks]))
        ),
        "the positions are too high. Read the cache's length before `append` changes it.": (
            attention(layer, config, positions + sizes.repeat_interleave(sizes))
        ),
        "a chunk attends only to itself. Attend over what `append` returns.": torch.cat(
            [_whole_attention(part, layer, config, positions[: part.size(1)]) for part in x.split(chunks, dim=1)], dim=1
        ),
    }
    actual = _in_chunks(step, x, chunks, answer.KVCache(sum(chunks)))
    otherwise = "one pass is right, but chunks are not. Rotate each key once, to its own position, before storing it."
    _expect_same(actual, expected, TOKEN_AXES, otherwise, mistakes, f"{_describe(config)}, in chunks of {chunks}")


def _expect_logits(answer: Any, model: Weights) -> None:
    config = model.config
    chunks = _random_chunks()
    ids = torch.randint(config.vocab_size, (2, sum(chunks)))
    with torch.no_grad():
        expected = model.package(ids)
    one_norm = [layer | {"post_attention_layernorm": layer["input_layernorm"]} for layer in model.layers]
    mistakes = {
        "the final norm, model.norm, is missing.": _residual_stream(model, ids) @ model.head.T,
        "the logits come from model.head, which is not always the embedding.": (
            _logits(replace(model, head=model.embedding), ids)
        ),
        "the MLP has a norm of its own, post_attention_layernorm.": _logits(replace(model, layers=one_norm), ids),
        "the norms' eps should be config.norm_eps.": _logits(
            replace(model, config=replace(config, norm_eps=1e-5)), ids
        ),
    }
    step = partial(answer.forward, model)
    axes = ("sequence", "token", "logit")
    otherwise = "each block adds attention and then the MLP to x, and each of those reads a normalised copy of x."
    actual = step(ids, _new_caches(answer, model, sum(chunks)))
    _expect_same(actual, expected, axes, otherwise, mistakes, f"{_describe(config)}, in one pass")

    actual = _in_chunks(step, ids, chunks, _new_caches(answer, model, sum(chunks)))
    otherwise = (
        "one pass is right, but chunks are not. Hand each layer its own cache, from the list that you are given."
    )
    _expect_same(actual, expected, axes, otherwise, case=f"{_describe(config)}, in chunks of {chunks}")


def _expect_bytes(answer: Any, model: Weights, numbers: int, hint: str) -> None:
    """A token should take so many numbers in each layer. This counts every tensor that the caches refer to."""
    ids = torch.randint(model.config.vocab_size, (2, 64))
    caches = _new_caches(answer, model, 64)
    _in_chunks(partial(answer.forward, model), ids, [63, 1], caches)
    held = held_bytes(caches) // (ids.numel() * len(caches))
    needed = numbers * model.embedding.itemsize
    expect(held <= needed, f"a full cache holds {held:,} bytes for each token, and needs {needed:,}. {hint}")


@torch.no_grad()
def _expect_likeliest(model: Weights, prompt: list[int], tokens: list[int]) -> None:
    """Of two tokens that tie within rounding, either will do."""
    logits = model.package(torch.tensor([prompt + tokens]))[0, len(prompt) - 1 : -1]
    for index, (token, row) in enumerate(zip(tokens, logits, strict=True)):
        expect(
            row[token] >= row.max() - TOLERANCE,
            f"at temperature 0, new token {index} is {token}, and the likeliest is {int(row.argmax())}. Feed the whole "
            "prompt and then each new token, and sample from the logits of the last position.",
        )


def _mla_mistakes(model: Weights) -> dict[str, Layer]:
    config = model.config
    layer = model.layers[0]
    scale = "The scale is 1 / √(K + R) in both forms."
    all_keys, all_values = layer["kv_b_proj"].split(
        [config.n_heads * config.key_dim, config.n_heads * config.value_dim]
    )
    regrouped = torch.cat([each.unflatten(0, (config.n_heads, -1)) for each in (all_keys, all_values)], dim=1)
    rope_first = layer["q_proj"].unflatten(0, (config.n_heads, -1)).roll(-config.rope_dim, dims=1)
    return {
        f"you scaled by the content key's width alone. {scale}": _with_scale(layer, config, config.key_dim**-0.5),
        f"you scaled by the absorbed query's width. {scale}": _with_scale(layer, config, config.values_per_layer**-0.5),
        "kv_b_proj holds one head's U and V, and then the next head's. Split it into heads first.": (
            layer | {"kv_b_proj": regrouped.flatten(0, 1)}
        ),
        "a query's rotary part is its last R channels, not its first.": layer | {"q_proj": rope_first.flatten(0, 1)},
    }


def _with_scale(layer: Layer, config: Config, scale: float) -> Layer:
    return layer | {"q_proj": layer["q_proj"] * scale * config.head_dim**0.5}


# Running the student's code.


def _layer_step(answer: Any, model: Weights, x: Tensor, cache: Any, absorbed: bool = False) -> Tensor:
    if model.config.attention == "mla":
        return answer.latent_attention(x, model.layers[0], model.config, cache, absorbed)
    return answer.grouped_attention(x, model.layers[0], model.config, cache)


def _new_caches(answer: Any, model: Weights, capacity: int) -> list[Any]:
    return [answer.KVCache(capacity) for _ in model.layers]


def _in_chunks(step: Step, inputs: Tensor, chunks: list[int], cache: Any) -> Tensor:
    return torch.cat([step(part.clone(), cache) for part in inputs.split(chunks, dim=1)], dim=1)


def _work_for_each_cached_token(step: Step, inputs: Tensor, new_cache: Callable[[int], Any]) -> float:
    """How much more a decoding step costs after a long prompt than after a short one, for each token between them."""
    short = 8
    operations = []
    for length in (short, LONG):
        cache = new_cache(length + 1)
        step(inputs[:, :length], cache)
        with CountWork() as work:
            step(inputs[:, length : length + 1], cache)
        operations.append(work.operations)
    return (operations[1] - operations[0]) / (LONG - short)


def _model_work(answer: Any, model: Weights) -> float:
    ids = torch.randint(model.config.vocab_size, (1, LONG + 1))
    work = _work_for_each_cached_token(partial(answer.forward, model), ids, partial(_new_caches, answer, model))
    return work / len(model.layers)


def _absorbed_work(config: Config) -> int:
    """Each head scores a latent and its rotary key, and then adds the latent to its sum."""
    return config.n_heads * (2 * config.values_per_layer - config.rope_dim)


# Fresh inputs.


def _random_model(attention: str) -> Weights:
    """No two of its widths are equal, so that using one for another shows."""
    kv_heads = random.choice([2, 3])
    shape: dict[str, Any] = {"n_heads": 2 * kv_heads, "head_dim": random.choice([8, 12])}
    if attention == "gqa":
        shape["n_kv_heads"] = kv_heads
    if attention == "mla":
        shape["rope_dim"] = random.choice([4, 8])
        shape["head_dim"] = random.choice([14, 18]) + shape["rope_dim"]
        shape["value_dim"] = random.choice([16, 20])
        shape["kv_latent_dim"] = random.choice([28, 34])
    config = Config(
        attention=attention,
        vocab_size=len(CHARACTERS),
        d_model=random.choice([44, 52, 60]),
        n_layers=random.choice([2, 3]),
        rope_base=random.uniform(50, 500),
        norm_eps=random.uniform(0.1, 0.3),
        tie_embeddings=False,
        **shape,
    )
    model = Model(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.normal_(std=1.3 * weight.size(1) ** -0.5)
        else:
            weight.uniform_(0.5, 1.5)
    model.embed_tokens.weight.normal_()
    return weights_of(model, Tokenizer.of_characters(CHARACTERS))


def _random_chunks() -> list[int]:
    """A prefill in two chunks, two decoding steps, and then a further turn."""
    return [random.randint(5, 7), random.randint(2, 4), 1, 1, random.randint(2, 4)]


def _describe(config: Config) -> str:
    widths = f"G = {config.n_kv_heads}, D = {config.head_dim}"
    if config.attention == "mla":
        widths = f"K = {config.key_dim}, R = {config.rope_dim}, Dv = {config.value_dim}, Dc = {config.kv_latent_dim}"
    return f"{config.attention} (C = {config.d_model}, H = {config.n_heads}, {widths})"


# The model without a cache. Given other weights or positions, it shows what a mistake would compute.


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def _swiglu(x: Tensor, layer: Layer) -> Tensor:
    return F.linear(F.silu(F.linear(x, layer["gate_proj"])) * F.linear(x, layer["up_proj"]), layer["down_proj"])


def _attention(query: Tensor, keys: Tensor, values: Tensor, scale: float, first: int | None = None) -> Tensor:
    """The first query sees the tokens up to `first`, which by default is its own."""
    first = keys.size(2) - query.size(2) if first is None else first
    sees = torch.ones(query.size(2), keys.size(2), dtype=torch.bool).tril(first)
    keys, values = (each.repeat_interleave(query.size(1) // each.size(1), dim=1) for each in (keys, values))
    return (query @ keys.mT * scale).where(sees, -torch.inf).softmax(dim=3) @ values


def _whole_attention(
    x: Tensor, layer: Layer, config: Config, positions: Tensor, latent_eps: float | None = 1e-6
) -> Tensor:
    def heads(inputs: Tensor, name: str, count: int) -> Tensor:
        return torch.stack(F.linear(inputs, layer[name]).chunk(count, dim=2), dim=1)

    def rotated(whole: Tensor) -> Tensor:
        content, rotary = whole.tensor_split([config.head_dim - config.rope_dim], dim=3)
        return torch.cat([content, complex_rope(rotary, positions, config.rope_base)], dim=3)

    if config.kv_latent_dim:
        latents, rope_keys = F.linear(x, layer["kv_a_proj_with_mqa"]).tensor_split([config.kv_latent_dim], dim=2)
        if latent_eps is not None:
            latents = _norm(latents, layer["kv_a_layernorm"], latent_eps)
        keys, values = heads(latents, "kv_b_proj", config.n_heads).tensor_split([config.key_dim], dim=3)
        keys = torch.cat([keys, torch.stack([rope_keys] * config.n_heads, dim=1)], dim=3)
    else:
        keys = heads(x, "k_proj", config.n_kv_heads)
        values = heads(x, "v_proj", config.n_kv_heads)
    query = heads(x, "q_proj", config.n_heads)
    out = _attention(rotated(query), rotated(keys), values, config.head_dim**-0.5)
    return F.linear(torch.cat(out.unbind(dim=1), dim=2), layer["o_proj"])


def _residual_stream(model: Weights, ids: Tensor) -> Tensor:
    config = model.config
    positions = torch.arange(ids.size(1))
    x = model.embedding[ids]
    for layer in model.layers:
        x = x + _whole_attention(_norm(x, layer["input_layernorm"], config.norm_eps), layer, config, positions)
        x = x + _swiglu(_norm(x, layer["post_attention_layernorm"], config.norm_eps), layer)
    return x


def _logits(model: Weights, ids: Tensor) -> Tensor:
    return _norm(_residual_stream(model, ids), model.norm, model.config.norm_eps) @ model.head.T
