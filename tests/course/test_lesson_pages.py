import pytest

from minigpt.course.exercises import exercises_of
from minigpt.course.solutions import pages
from wrong_answers import assert_checks_teach, edited

HASH = "hash((name, *tokens[stop - page_size : stop]))"
CHANGES = {
    pages.slots_of: [
        ("arange(length)", "arange(len(table) * page_size)", "partly filled"),
        ("tensor(table)", "tensor(sorted(table))", "table's order"),
        ("pages * page_size", "pages", "page p begins"),
    ],
    pages.paged_attention: [
        ('pool["key"].flatten(1, 2)', 'pool["key"].flatten(1, 2).clone()', "unchanged"),
        ("keys[:, slots[positions]]", "keys[:, positions]", "you wrote to"),
        ("n_kv_heads), positions,", "n_kv_heads), 0 * positions,", "after RoPE"),
        ("values[:, slots[positions]] = value", "pass", "values too"),
        ("keys[:, slots], values[:, slots]", "key, value", "only to the new tokens"),
        ("int(positions[-1]) + 1", "len(table) * page_size", "rest of the last page"),
    ],
    pages.steps_needed: [
        ("in lengths:", "in sorted(lengths):", "you sorted"),
        ("max(free_at)", "sum(max(lengths[at : at + rows]) for at in range(0, len(lengths), rows))", "static"),
        ("max(free_at)", "max(sum(lengths[row::rows]) for row in range(rows))", "in turn"),
        ("max(free_at)", "sum(lengths) // rows", "can't be split"),
    ],
    pages.admit: [
        ("while server.waiting:", "for _ in server.waiting[:1]:", "you started 1"),
        ("server.waiting[0]", "min(server.waiting, key=lambda each: len(each.tokens))", "in their order"),
        ("len(request.tokens)", "request.ends_at", "can't know `ends_at`"),
        ("math.ceil", "math.floor", "Round up"),
        ("[server.free.pop() for _ in range(needed)]", "server.free[:needed]", "must leave `free`"),
        ("needed + spare", "needed", "fewer than `server.spare`"),
        (" if server.running else 0", "", "wait for ever"),
    ],
    pages.make_room: [
        ("running.pop()", "running.pop(0)", "pre-empt the newest"),
        ("insert(0, newest)", "append(newest)", "front of the queue"),
        ("server.waiting.insert(0, newest)", "pass", "must wait again"),
        ("newest.computed = 0", "pass", "`computed` is 0"),
        ("server.free += newest.table", "server.free += newest.table[:1]", "leaked"),
        ("<= len", "< len", "you left that request with"),
    ],
    pages.serve_step: [
        ("make_room(server)\n    admit(server)", "admit(server)\n    make_room(server)", "Make room before you admit"),
        ("make_room(server)", "pass", "Call `make_room`"),
        ("admit(server)", "pass", "Call `admit`"),
        ("list(server.running)", "server.running", "while you loop over it"),
        ("computed = len(request.tokens)", "computed += 1", "except the new one"),
        ("server.free += request.table", "pass", "leaked"),
    ],
    pages.page_names: [
        (HASH, "sum(tokens[:stop])", "a sum or a set forgets the order"),
        (HASH, "hash(tuple(tokens[stop - page_size : stop]))", "another beginning"),
        (HASH, "name + hash(tuple(tokens[stop - page_size : stop]))", "inside the hash"),
        ("len(tokens) + 1", "len(tokens) + page_size", "not full"),
    ],
    pages.make_writable: [
        ("references[shared] -= 1", "pass", "never be free"),
        ("references[shared] -= 1", "references[shared] = 0", "only this one's"),
    ],
}
WRONG_ANSWERS = {
    function.__name__: [(edited(function, old, new), words) for old, new, words in changes]
    for function, changes in CHANGES.items()
}


def test_the_checks_name_typical_mistakes():
    assert_checks_teach("pages", WRONG_ANSWERS)


@pytest.mark.parametrize("exercise", exercises_of("pages"), ids=lambda exercise: exercise.name)
def test_the_verdicts_do_not_depend_on_the_seed(exercise):
    same_hint_again = {
        "steps_needed": [(edited(pages.steps_needed, "in lengths:", "in sorted(lengths)[::-1]:"), "you sorted")],
        "page_names": [(edited(pages.page_names, "*tokens[stop - page_size : stop]", "sum(tokens[:stop])"), "a sum")],
    }
    for seed in range(1, 6):
        assert exercise.judge(getattr(pages, exercise.name), seed)
        for answer, words in WRONG_ANSWERS[exercise.name] + same_hint_again.get(exercise.name, []):
            assert words in exercise.judge(answer, seed).message
