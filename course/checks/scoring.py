"""The checks of lesson 12: invent a scorer, and rank it."""

import random
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.cache.scored import Scored
from minigpt.cache.step import Step
from minigpt.course.exercises import Exercise, Hint
from minigpt.course.hints import expect, expect_close, is_close
from minigpt.lab.conformance import CacheCheckError, check_cache, sharp_model
from minigpt.serving.generation import prefill

MAY_CALL = ("model.py", "serving/generation.py", "kernels/inputs.py", "attention/rope.py")


@Exercise
def keep_best(answer: Callable[..., Any]) -> None:
    for sinks, recent in ((2, 3), (0, 3), (2, 0)):
        scores = torch.rand(2, 30)
        scores[:, [0, 1, 27, 28, 29]] /= 100  # so that they survive only if they are protected
        given = scores.clone()
        result = answer(given, 10, sinks, recent)
        expect(given.equal(scores), "you changed the caller's scores. Work on a copy, as masked_fill makes.")
        expect(isinstance(result, Tensor) and result.ndim == 2, "return the slots as a (G, budget) tensor.")
        expect(result.size(1) != 10 + sinks + recent, "the sinks and the recent tokens count towards the budget.")
        expect(result.shape == (2, 10), f"the result should have shape (2, 10), and yours has {tuple(result.shape)}.")
        for slots, row in zip(result.tolist(), scores.tolist(), strict=True):
            expect(recent or set(range(sinks)) <= set(slots), "with recent=0 you protect every token. Mind `-0:`.")
            expect(set(range(sinks)) <= set(slots), "the first `sinks` tokens must stay, whatever they score.")
            expect(set(range(30 - recent, 30)) <= set(slots), "the last `recent` tokens must stay too.")
            best = sorted(range(sinks, 30 - recent), key=row.__getitem__)[-(10 - sinks - recent) :]
            when = "" if recent else " With recent=0 they don't. Mind `-0:`."
            expect(set(best) <= set(slots), f"the other places should go to each head's highest scores.{when}")
            expect(slots == sorted(slots), "give each head's slots in rising order.")


@Exercise
def mean_received(answer: Callable[..., Any]) -> None:
    weights = (torch.randn(6, 9, 9) + torch.full((9, 9), -torch.inf).triu(1)).softmax(dim=2)
    means = torch.stack([weights[:, token:, token].mean(dim=1) for token in range(9)], dim=1)
    expected = torch.stack([means[:3].mean(dim=0), means[3:].mean(dim=0)])
    totals = expected * torch.arange(9, 0, -1)
    mistakes = {
        "that is the total. Divide each token's by the number of queries that can see it.": totals,
        "you divided every total by S. Token j is seen by only S - j queries.": totals / 9,
        "you divided by j + 1. It is the first token that all S queries see.": totals / torch.arange(1, 10),
        "there is still a row for each query head. Average the heads that share a KV head.": means,
        "your groups are of heads that lie G apart. Neighbouring heads share one.": means.view(3, 2, 9).mean(dim=0),
    }
    expect_close(answer(weights.clone(), 2), expected, "sum over the queries, which are dimension 1.", mistakes)


@Exercise
def my_score(answer: Callable[..., Any]) -> None:
    scores: list[Tensor] = []

    class Mine(Scored):
        def score(self, step: Step) -> Tensor:
            result = answer(step)
            expect(isinstance(result, Tensor), "return the scores as a tensor.")
            is_shaped = result.ndim == 3 and result.shape[::2] == step.positions.shape[::2]
            expect(is_shaped, f"give one score for each head and slot, (B, G, S); yours are {tuple(result.shape)}.")
            scores.append(result.double().clone())
            return result

    model = sharp_model("gqa", 48)
    for ids in torch.randint(64, (2, 1, 20)):
        model(ids, model.new_cache(Mine(8)))
    expect(
        not is_close(scores[0], scores[len(scores) // 2], 1e-12), "two texts got the same scores. Look at the tokens."
    )
    try:
        check_cache(Mine(8), model)
    except CacheCheckError as error:
        raise Hint(f"check_cache says: {error}") from None


@Exercise
def continuation_loss(answer: Callable[..., Any]) -> None:
    model = sharp_model("gqa", 48, n_layers=1)
    passage = random.choices(range(64), k=20)
    following = random.choices(range(64), k=8)
    targets = torch.tensor(following)

    cache = model.new_cache("keynorm", budget=4, evict="once")
    from_the_prefill = prefill(model, passage, cache)
    logits = torch.cat([from_the_prefill[None], model(targets[None], cache)[0]])  # row i predicts following[i]
    uncompressed = model(torch.tensor([passage + following]))[0, len(passage) : -1]
    expected = F.cross_entropy(logits[1:-1], targets[1:])
    mistakes = {
        "that is the full cache's loss. Prefill the passage alone, so that it is compressed before the rest comes.": (
            F.cross_entropy(uncompressed, targets[1:])
        ),
        "leave out following[0]. The prefill predicts it before anything is evicted.": (
            F.cross_entropy(logits[:-1], targets)
        ),
        "each token is scored by its own logits. Those predict the next token, so shift the targets by one.": (
            F.cross_entropy(logits[1:-1], targets[:-1])
        ),
        "that is the sum of the losses. Take their mean.": expected * 7,
    }
    result = answer(model, model.new_cache("keynorm", budget=4, evict="once"), list(passage), list(following))
    expect(isinstance(result, float | Tensor), "return the loss as a number.")
    otherwise = "feed following[:-1] after the prefill, and take the cross-entropy with following[1:]."
    expect_close(torch.as_tensor(result, dtype=torch.float64), expected, otherwise, mistakes, 1e-6)


@Exercise
def paired_interval(answer: Callable[..., Any]) -> None:
    second = 3 + torch.randn(9)
    first = second + 0.4 + 0.2 * torch.randn(9)
    t = random.uniform(2.2, 2.8)
    differences = (first - second).tolist()
    mean = sum(differences) / 9
    deviation = (sum((each - mean) ** 2 for each in differences) / 8) ** 0.5
    ends = torch.tensor([-t, t])
    mistakes = {
        "you used each method's own spread. Subtract first, and take the spread of the differences.": (
            mean + ends * (first.var() + second.var()).sqrt() / 3
        ),
        "that is the spread of one difference. A mean of n is surer, so divide by √n.": mean + ends * deviation,
        "you divided by n. Divide by its square root.": mean + ends * deviation / 9,
        "the differences are the wrong way round. Take first - second.": -mean + ends * deviation / 3,
    }
    result = answer(first, second, t)
    result = torch.tensor([float(each) for each in result]) if isinstance(result, tuple | list) else result
    expect_close(result, mean + ends * deviation / 3, "give the mean difference, minus and plus t s / √n.", mistakes)


@Exercise
def paired_test(answer: Callable[..., Any]) -> None:
    # Whole numbers, and eight of them, so that every mean is exact and a tie is a tie.
    second = torch.randint(100, 900, (8,)).float()
    differences = [*random.choices(range(20, 60), k=6), *random.choices(range(-40, -20), k=2)]
    first = second + torch.tensor(differences)
    sums = [0]
    for difference in differences:
        sums = [total + sign * difference for total in sums for sign in (1, -1)]
    distances = torch.tensor(sums).abs()
    expected = (distances >= sum(differences)).float().mean()
    mistakes = {
        "you counted one direction only. Either method might have won, so compare absolute values.": expected / 2,
        "a pattern that is exactly as far from 0 counts too, as the observed one is. Use >=.": (
            (distances > sum(differences)).float().mean()
        ),
        "that is the number of patterns. Divide by all 2**n.": expected * 256,
    }
    result = answer(first.clone(), second.clone())
    expect(isinstance(result, int | float | Tensor), "return the p-value as a number.")
    otherwise = "flip the signs of first - second in all 2**n ways, and compare each |mean| with the observed one."
    expect_close(torch.as_tensor(result), expected, otherwise, mistakes)
    swapped = "swapping the two methods changed the p-value. Take the absolute value of the observed mean too."
    expect_close(torch.as_tensor(answer(second.clone(), first.clone())), expected, swapped)


@Exercise
def evict(answer: Callable[..., Any]) -> None:
    keys, totals = torch.randn(2, 8, 4), torch.rand(2, 8)
    slots = torch.tensor([[0, 3, 4, 7], [1, 2, 6, 7]])
    kept_keys, kept_totals = answer(keys.clone(), totals.clone(), slots)
    expect_close(kept_keys, torch.stack([keys[0, slots[0]], keys[1, slots[1]]]), "the keys were right as they were.")
    mistakes = {
        "token 3 has moved to slot 1. Whose total does it find there?": totals[:, :4],
        "each head keeps its own slots, and you used the first head's for both.": totals[:, slots[0]],
    }
    expected = torch.stack([totals[0, slots[0]], totals[1, slots[1]]])
    expect_close(kept_totals, expected, "each total should move exactly as its key does.", mistakes)
