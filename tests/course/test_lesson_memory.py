import numpy as np

from minigpt.course.solutions import memory
from wrong_answers import assert_checks_teach


def writes(function):
    return lambda *arrays: np.copyto(arrays[-1], function(*arrays[:-1]))


def truncates(weight):
    scales = memory.quantise_rows(weight)[1]
    return (weight / scales[:, None]).astype(np.int8), scales


def one_sequence_at_a_time(weight, xs, out):
    for x, own_out in zip(xs, out, strict=True):
        memory.matvec(weight, x, own_out)


def test_the_checks_name_typical_mistakes():
    wrong_answers = {
        "speed_limit": [
            (lambda rate, weights, bits, *cache: memory.speed_limit(rate, weights, 8 * bits, *cache), "in bits"),
            (lambda rate, weights, bits, *cache: memory.speed_limit(rate, weights, bits, 0, 0), "left out the cache"),
        ],
        "matvec": [
            (writes(lambda weight, x: weight @ x), "loops yourself"),
            (writes(lambda weight, x: (weight @ x).cumsum()), "again for each"),
            (lambda weight, x, out: weight @ x, "unchanged"),
        ],
        "quantise_rows": [(truncates, "Round first"), (lambda weight: (weight, weight.max(1) / 127), "absolute")],
        "matvec8": [
            (writes(lambda codes, scales, x: codes @ x), "missing"),
            (writes(lambda codes, scales, x: codes @ (x * scales)), "column's"),
        ],
        "matvec_batch": [
            (one_sequence_at_a_time, "outermost"),
            (writes(lambda weight, xs: (xs @ weight.T).cumsum(0)), "again for each"),
            (writes(lambda weight, xs: xs @ weight.T), "loops yourself"),
        ],
        "batch_limit": [
            (lambda batch, *rest: memory.batch_limit(batch, *rest) / batch, "one sequence's speed"),
            (lambda batch, weights, *rest: memory.batch_limit(batch, batch * weights, *rest), "shares one reading"),
            (lambda batch, weights, cache, rate, _: batch * rate / (weights + cache), "has its own"),
            (lambda b, weights, cache, rate, compute: b / ((weights + b * cache) / rate + b / compute), "their sum"),
            (lambda *given: memory.batch_limit(*given[:-1], 1e9), "more than R"),
        ],
        "largest_batch": [
            (lambda total, slowest, weights, cache, *rates: int(total // cache), "weights need memory"),
            (lambda total, slowest, weights, cache, *rates: round((total - weights) / cache), "Round down"),
            (lambda total, slowest, weights, cache, *rates: int((total - weights) // cache), "too slow"),
            (lambda *given: memory.largest_batch(*given[:-1], 1e9), "limit on compute"),
            (lambda *given: max(1, memory.largest_batch(*given)), "return 0"),
        ],
        "from_bfloat16": [
            (lambda bits: bits.astype(np.float32), "integer's value"),
            (lambda bits: bits.view(np.float16), "not NumPy's"),
        ],
    }
    assert_checks_teach("memory", wrong_answers)
