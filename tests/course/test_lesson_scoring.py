import itertools
import operator

import torch
import torch.nn.functional as F

import minigpt
from minigpt.course.checks import scoring as check
from minigpt.course.solutions import scoring
from wrong_answers import assert_checks_teach


def unpaired(first, second, t):
    return (first - second).mean() + torch.tensor([-t, t]) * (first.var() + second.var()).sqrt() / len(first) ** 0.5


def in_one_pass(model, cache, passage, following):
    logits = model(torch.tensor([passage + following[:-1]]), cache)[0]
    return F.cross_entropy(logits[len(passage) :], torch.tensor(following[1:]))


def with_the_first_token(model, cache, passage, following):
    first = minigpt.prefill(model, passage, cache)
    logits = torch.cat([first[None], model(torch.tensor([following[:-1]]), cache)[0]])
    return F.cross_entropy(logits, torch.tensor(following))


def unshifted(model, cache, passage, following):
    minigpt.prefill(model, passage, cache)
    return F.cross_entropy(model(torch.tensor([following[:-1]]), cache)[0], torch.tensor(following[:-1]))


def counts_patterns(is_extreme):
    def p_value(first, second):
        signs = torch.tensor(list(itertools.product([1, -1], repeat=len(first))))
        return is_extreme((signs * (first - second)).mean(dim=1), (first - second).mean()).float().mean()

    return p_value


def test_the_checks_name_typical_mistakes():
    wrong_answers = {
        "keep_best": [
            (lambda scores, budget, sinks, recent: scoring.keep_best(scores, budget, 0, recent), "first `sinks`"),
            (lambda scores, budget, *kept: scoring.keep_best(scores, budget + sum(kept), *kept), "count towards"),
            (lambda scores, *sizes: scoring.keep_best(scores.zero_(), *sizes), "caller's scores"),
        ],
        "mean_received": [
            (lambda weights, heads: weights.sum(1).view(heads, 3, -1).mean(1), "the total"),
            (lambda weights, heads: weights.mean(1).view(heads, 3, -1).mean(1), "S - j"),
        ],
        "my_score": [
            (lambda step: step.positions, "same scores"),
            (lambda step: step.store.read().key, "one score for each"),
            (lambda step: scoring.my_score(step).flip(0), "padding"),
        ],
        "continuation_loss": [
            (in_one_pass, "passage alone"),
            (with_the_first_token, "leave out"),
            (unshifted, "shift"),
        ],
        "paired_interval": [(unpaired, "own spread"), (lambda a, b, t: scoring.paired_interval(b, a, t), "wrong way")],
        "paired_test": [
            (counts_patterns(operator.ge), "one direction"),
            (counts_patterns(lambda means, observed: means.abs() > observed.abs()), "Use >="),
            (counts_patterns(lambda means, observed: means.abs() >= observed), "swapping"),
        ],
        "evict": [
            (lambda keys, totals, slots: (scoring.evict(keys, totals, slots)[0], totals[:, :4]), "Whose total"),
            (lambda keys, totals, slots: (scoring.evict(keys, totals, slots)[0], totals[:, slots[0]]), "first head"),
        ],
    }
    assert_checks_teach("scoring", wrong_answers)


def test_an_answer_may_run_the_packages_model():
    def token_by_token(model, cache, passage, following):
        minigpt.prefill(model, passage, cache)
        logits = torch.cat([model(torch.tensor([[token]]), cache)[0] for token in following[:-1]])
        return F.cross_entropy(logits, torch.tensor(following[1:]))

    result = check.continuation_loss.mark(token_by_token, seed=0)
    assert result, result.message
