from pathlib import Path

import pytest

from minigpt.course.exercises import exercises_of
from minigpt.course.lessons import FOLDER
from minigpt.course.marking import results_of

REFERENCE = (FOLDER / "solutions" / "project_llama.py").read_text(encoding="utf-8")
STARTER = FOLDER / "projects" / "my_llama.py"
STAGES = [exercise.name for exercise in exercises_of("project_llama")]
APPEND = "    keys, values = cache.append(key, value)"
CALLS_OUR_MLP = "    from minigpt.course.solutions.project_llama import mlp\n    return mlp(x, layer)\n"
GROUPS = "config.n_heads // config.n_kv_heads"


def changed(folder: Path, *changes):
    """The reference solution as a student's file, with each (old, new) text replaced once."""
    source = REFERENCE
    for old, new in changes:
        assert old in source, old
        source = source.replace(old, new, 1)
    path = folder / "my_llama.py"
    path.write_text(source, encoding="utf-8")
    return path


def first_failure(path, seed=0):
    return next((result for result in results_of(path, seed) if not result.passed), None)


def slow(*case):
    """These come after the first count of operations, which imports much of PyTorch."""
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.slow
def test_the_reference_passes_every_stage(tmp_path):
    results = list(results_of(changed(tmp_path), seed=1))
    assert [result.message for result in results if not result.passed] == []
    assert [result.exercise for result in results] == STAGES
    assert "mla model continues" in results[-1].message


@pytest.mark.slow
def test_pytorchs_attention_on_repeated_heads_passes_too(tmp_path):
    by_pytorch = (
        "    keys, values = (each.repeat_interleave(heads // kv_heads, dim=1) for each in (keys, values))\n"
        "    mask = torch.ones(new, total, dtype=torch.bool).tril(total - new)\n"
        "    return F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)\n"
    )
    changes = [("    rows = query", by_pytorch + "    rows = query"), ("torch.float64", "torch.float32")]
    assert first_failure(changed(tmp_path, *changes), seed=2) is None


def test_the_starter_fails_every_stage_and_names_what_to_write():
    results = list(results_of(STARTER, seed=0))
    assert all("still raises NotImplementedError" in result.message for result in results)
    assert "`rms_norm`" in results[0].message


def test_a_blank_file_is_told_what_it_lacks(tmp_path):
    path = tmp_path / "my_llama.py"
    path.write_text('PROJECT = "llama"\n')
    assert "has no attribute 'rms_norm'" in first_failure(path).message


def test_the_specification_describes_every_stage():
    specification = (STARTER.parent / "1_llama.md").read_text(encoding="utf-8")
    assert [stage for stage in STAGES if f"`{stage}`" not in specification] == []


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("    config = model.config\n", "    return model.package(ids)\n", "calls our own version"),
        ("if __name__", "from minigpt.course.solutions.project_llama import attend\nif __name__", "is our solution"),
        ("Weights, load_weights", "Weights, load_weights, rotate", "our own RoPE"),
        ("    gate = x", f"{CALLS_OUR_MLP}    gate = x", "mlp in course/solutions/project_llama.py"),
    ],
)
def test_a_wrapper_fails(tmp_path, old, new, words):
    assert words in first_failure(changed(tmp_path, (old, new))).message


WRONG_ANSWERS = [
    ("rms_norm", "`eps` is missing", [("mean_square + eps", "mean_square")]),
    ("mlp", "SiLU goes on the gate", [("F.silu(gate) * up", "gate * F.silu(up)")]),
    ("rope", "turn clockwise", [("sin = angles.sin()", "sin = -angles.sin()")]),
    ("attend", "they are the last T", [("torch.arange(total - new, total)", "torch.arange(new)")]),
    ("attend", "Use the `scale` given", [("keys.mT * scale", "keys.mT / width**0.5")]),
    ("kv_cache", "copies the old tokens", [("[buffer[..., :stop, :] for", "[buffer[..., :stop, :].clone() for")]),
    ("kv_cache", "unused slots", [("[buffer[..., :stop, :] for", "[buffer for")]),
    ("grouped_attention", "positions start at 0", [("cache.length + torch.arange", "torch.arange")]),
    ("grouped_attention", "attends only to itself", [("attend(query, keys, values, c", "attend(query, key, value, c")]),
    ("forward", "not always the embedding", [("model.head.T", "model.embedding.T")]),
    ("forward", "final norm", [("    x = rms_norm(x, model.norm, config.norm_eps)\n", "")]),
    (
        "cache_saves_work",
        "before any are repeated",
        [(APPEND, f"    key, value = (each.repeat_interleave({GROUPS}, 1) for each in (key, value))\n{APPEND}")],
    ),
    slow(
        "cache_saves_work",
        "Only the new token",
        [("    out = attend(", '    _join_heads(values) @ layer["v_proj"] @ layer["up_proj"].T\n    out = attend(')],
    ),
    slow("mla_expanded", "eps of 1e-6", [('layernorm"], LATENT_NORM_EPS', 'layernorm"], config.norm_eps')]),
    slow("mla_expanded", "content key's width", [("scale = config.head_dim", "scale = config.key_dim")]),
    slow("mla_absorbed", "absorbed query's width", [("latents, scale)", "latents, query.size(-1) ** -0.5)")]),
    slow("mla_absorbed", "still rebuilds", [("    if absorbed:", "    if False:")]),
    slow("mla_absorbed", "Write both forms", [("    if absorbed:", "    if True:")]),
    slow(
        "mla_model",
        "its one rotary key",
        [
            ("latent, rope_key)", "latent, rope_key.expand(-1, config.n_heads, -1, -1))"),
            ("    up = layer[", "    rope_keys = rope_keys[:, :1]\n    up = layer["),
        ],
    ),
    slow("mla_model", "decodes in the expanded form", [("absorbed=ids.size(1) == 1", "absorbed=False")]),
    slow("sample", "past `top_p` should stay", [("ranked.cumsum(dim=-1) - ranked", "ranked.cumsum(dim=-1)")]),
    slow("sample", "you return ranks", [("tokens.gather(1, ranks)", "ranks")]),
    slow(
        "generate",
        "feed each token only once",
        [
            ("forward(model, ids, caches)", "forward(model, ids, [KVCache(99) for _ in caches])"),
            ("torch.tensor([[token]])", "torch.tensor([prompt + tokens])"),
        ],
    ),
    slow("generate", "logits of the last position", [("logits[:, -1]", "logits[:, 0]")]),
    slow("generate", "any of config.eos_token_ids", [("in model.config.eos_token_ids", "in ()")]),
    slow("reply", "Use `encode_chat`", [("if tokenizer.chat_template else", "if False else")]),
]


@pytest.mark.parametrize(("stage", "words", "changes"), WRONG_ANSWERS)
def test_a_wrong_answer_first_fails_at_its_own_stage_with_a_hint_that_fits(tmp_path, stage, words, changes):
    result = first_failure(changed(tmp_path, *changes))
    assert result.exercise == stage and words in result.message, result.message


def test_a_hint_says_where_the_first_difference_is(tmp_path):
    message = first_failure(changed(tmp_path, ("cache.length + torch.arange", "torch.arange"))).message
    first_chunk = message.partition("in chunks of [")[2].partition(",")[0]
    assert f"The first difference is at sequence 0, token {first_chunk}, channel 0" in message
