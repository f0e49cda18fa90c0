import torch

from minigpt.course.checks import speculation as check
from minigpt.course.solutions import speculation
from minigpt.course.solutions.kv_cache import cached_forward, generate
from wrong_answers import assert_checks_teach


def loop_with(mistake):
    def speculate(model, prompt, count, attention, draft):
        caches = [{} for _ in model.layers]
        text = list(prompt)
        cached_forward(model, torch.tensor(text if mistake == "prefill" else text[:-1]), caches, attention)
        while len(text) < len(prompt) + count:
            guesses = draft(text)
            guesses = [] if mistake == "unused" else guesses
            logits = cached_forward(model, torch.tensor(text[-1:] + guesses), caches, attention)
            text += speculation.accept_greedy(guesses, logits)
            speculation.truncate(caches, len(text) - {"stale": 0, "short": 2}.get(mistake, 1))
        return text[len(prompt) :][: None if mistake == "overshoot" else count]

    return speculate


def sampling_with(mistake):
    def accept(guesses, p, q):
        for index, guess in enumerate(guesses):
            if torch.rand(()) >= p[index, guess] / q[index, guess]:
                owed = p[index] if mistake == "from p" else speculation.residual(p[index], q[index])
                return [*guesses[:index], int(torch.multinomial(owed, 1))]
        return guesses if mistake == "no extra" else [*guesses, int(p[-1].argmax())]

    return accept


def keeps_the_last(caches, length):
    for cache in caches:
        cache.update({name: stored[..., -length:, :] for name, stored in cache.items()})


def leaves(extra):
    def check_guesses(model, caches, text, guesses, attention):
        logits = cached_forward(model, torch.tensor(text[-1:] + guesses), caches, attention)
        tokens = speculation.accept_greedy(guesses, logits)
        speculation.truncate(caches, len(text) + len(tokens) - 1 + extra)
        return tokens

    return check_guesses


def test_the_checks_name_typical_mistakes():
    speedup = speculation.expected_speedup
    wrong_answers = {
        "lookup": [
            (lambda text, n, count: [], "matched themselves"),
            (lambda text, n, count: speculation.lookup(text, 1, count), "only the last token"),
        ],
        "accept_greedy": [
            (lambda guesses, logits: speculation.accept_greedy(guesses, logits)[:-1], "own token"),
            (lambda guesses, logits: logits.argmax(1).tolist(), "first rejection"),
        ],
        "truncate": [
            (lambda caches, length: speculation.truncate([dict(each) for each in caches], length), "no cache"),
            (lambda caches, length: speculation.truncate(caches[:1], length), "only some layers"),
            (lambda caches, length: [cache["key"] for cache in caches], "other names"),
            (keeps_the_last, "Keep the first"),
        ],
        "speculate": [
            (lambda *arguments: generate(*arguments[:4]), "never called the drafter"),
            (loop_with("prefill"), "fed twice"),
            (loop_with("stale"), "still in the cache"),
            (loop_with("short"), "too much"),
            (loop_with("overshoot"), "exactly `count`"),
            (loop_with("unused"), "too many passes"),
        ],
        "expected_speedup": [
            (lambda a, k, c, f: speedup(a, k, 1, f), "what a pass costs"),
            (lambda a, k, c, f: (1 + a * k) / c, "earlier ones stood"),
            (lambda a, k, c, f: speedup(a, k - 1, c, f), "one term early"),
            (lambda a, k, c, f: f * speedup(a, k, c, 1) + 1 - f, "averaged two"),
            (lambda a, k, c, f: (f * (1 - a ** (k + 1)) / (1 - a) + 1 - f) / (f * c + 1 - f), "a = 1"),
        ],
        "residual": [
            (lambda p, q: (p - q).clamp(min=0), "Divide"),
            (lambda p, q: speculation.residual(q, p), "exceeds"),
        ],
        "accept_sampled": [
            (lambda guesses, p, q: guesses, "whose p is 0"),
            (sampling_with("no extra"), "one more token"),
            (sampling_with("from p"), "residual, not p"),
            (sampling_with("argmax"), "its argmax"),
        ],
        "check_guesses": [(leaves(1), "still in the cache"), (leaves(-1), "too much")],
    }
    assert_checks_teach("speculation", wrong_answers)


def test_a_loop_may_take_its_first_token_from_the_prefill():
    def speculate(model, prompt, count, attention, draft):
        caches = [{} for _ in model.layers]
        text = [*prompt, int(cached_forward(model, torch.tensor(prompt), caches, attention)[-1].argmax())]
        while len(text) < len(prompt) + count:
            text += speculation.check_guesses(model, caches, text, draft(text), attention)
        return text[len(prompt) :][:count]

    result = check.speculate.judge(speculate)
    assert result, result.message
