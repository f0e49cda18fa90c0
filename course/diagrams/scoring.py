"""The diagrams of lesson 12: invent a scorer, and rank it."""

import itertools

from minigpt.course.drawing import KEY, NEW, PLAIN, QUERY, VALUE, WASTED, Diagram


def ranking() -> Diagram:
    diagram = Diagram("Of ten tokens, the sink, the two recent ones and the three best of the rest stay.", 20, 5.2)
    scores = ["0.1", "0.2", "0.9", "0.1", "0.3", "0.7", "0.5", "0.2", "0.1", "0.4"]
    kept = [QUERY, WASTED, KEY, WASTED, WASTED, KEY, KEY, WASTED, QUERY, QUERY]
    rows = [
        ("token", [QUERY] + [KEY] * 7 + [QUERY] * 2, list("0123456789")),
        ("score", [NEW if colour == KEY else PLAIN for colour in kept], scores),
        ("kept (budget 6)", kept, list("0×2××56×89")),
    ]
    for x, label in ((5.25, "sink"), (11.25, "ranked by score"), (18, "recent")):
        diagram.text(x, 0.55, label)
    for row, (name, colours, labels) in enumerate(rows):
        y = 1 + 1.3 * row
        diagram.text(4.1, y + 0.5, name, align="right")
        diagram.grid(4.5, y, [colours], [labels], cell=(1.5, 1), size=10)
    return diagram


def protocol() -> Diagram:
    diagram = Diagram("Each cache compresses the same passage, and only then gets the same question.", 20, 7)
    diagram.box(0.4, 2.9, 1.6, 1.2, "text", KEY)
    diagram.box(2, 2.9, 1.9, 1.2, "needle", NEW)
    diagram.box(3.9, 2.9, 1.6, 1.2, "text", KEY)
    for x, label in ((9.3, "1. compress"), (14, "2. ask"), (18, "3. score")):
        diagram.text(x, 0.5, label, weight="bold")
    for row, (name, colour) in enumerate((("full cache", PLAIN), ("your method", VALUE), ("random", PLAIN))):
        y = 1.2 + 1.8 * row
        diagram.arrow((5.5, 3.5), (7.5, y + 0.5))
        diagram.box(7.5, y, 3.6, 1, name, colour)
        diagram.arrow((11.1, y + 0.5), (12.5, y + 0.5))
        diagram.box(12.5, y, 3, 1, "question", QUERY)
        diagram.arrow((15.5, y + 0.5), (16.7, y + 0.5))
        diagram.box(16.7, y, 2.6, 1, "answer", PLAIN)
    return diagram


def sign_flips() -> Diagram:
    diagram = Diagram(
        "Three differences have eight patterns of signs. Two of them have a mean as far from 0 as the observed one, "
        "so the p-value is a quarter.",
        height=6.6,
    )
    differences = (0.1, 0.2, 0.6)
    for row in range(3):
        diagram.text(3.4, 1.5 + 0.9 * row, f"passage {row + 1}", align="right")
    diagram.text(3.4, 4.6, "mean", align="right", weight="bold")
    diagram.text(4.7, 0.6, "observed", size=9, weight="bold")
    for column, signs in enumerate(itertools.product((1, -1), repeat=3)):
        flipped = [sign * difference for sign, difference in zip(signs, differences, strict=True)]
        colours = [[PLAIN if sign > 0 else WASTED] for sign in signs]
        x = 3.8 + 2 * column
        diagram.grid(x, 1.05, colours, [[f"{each:+.1f}"] for each in flipped], cell=(1.8, 0.9))
        is_as_far = len(set(signs)) == 1
        diagram.box(x, 4.15, 1.8, 0.9, f"{sum(flipped) / 3:+.2f}", NEW if is_as_far else PLAIN, size=9)
    diagram.text(11.7, 5.9, "2 of the 8 means are at least 0.30 from 0, so p = 0.25.")
    return diagram
