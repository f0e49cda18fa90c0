"""The diagrams of lesson 10, FlashAttention."""

from minigpt.course.drawing import EMPTY, KEY, NEW, QUERY, VALUE, WASTED, Diagram


def memory_traffic() -> Diagram:
    diagram = Diagram(
        "Plain attention writes the scores and the weights to main memory, and reads both back. "
        "FlashAttention reads the queries, keys and values, and writes only the output.",
        height=9.6,
    )
    for top, title in ((0.5, "Plain attention: three kernels"), (5.4, "FlashAttention: one kernel")):
        diagram.text(0.3, top, title, 11, "left", weight="bold")
        diagram.text(0.3, top + 1.2, "on the chip\n(small, fast)", 9, "left")
        diagram.text(0.3, top + 3.1, "main memory\n(large, slow)", 9, "left")
        diagram.box(3.2, top + 2.5, 2.4, 1.2, "Q, K, V", KEY)
        diagram.box(17.3, top + 2.5, 2.4, 1.2, "output", VALUE)
        diagram.arrow((4.4, top + 2.5), (5.6, top + 1.6))
        diagram.arrow((17.3, top + 1.6), (18.5, top + 2.5))
    for left, label in ((5.4, "Q Kᵀ"), (10.1, "softmax"), (14.8, "weights × V")):
        diagram.box(left, 1.2, 2.7, 1, label)
    for left, label in ((7.7, "scores\nT × S"), (12.4, "weights\nT × S")):
        diagram.box(left, 3, 2.8, 1.2, label, WASTED)
        diagram.arrow((left - 0.2, 2.2), (left + 0.7, 3))
        diagram.arrow((left + 2.1, 3), (left + 3, 2.2))
    diagram.box(5.4, 6.1, 12.1, 1, "all three steps, on one small tile of scores at a time", NEW)
    diagram.text(11.45, 8.5, "nothing of size T × S is stored", style="italic")
    return diagram


def running_totals() -> Diagram:
    diagram = Diagram(
        "The worked example in two tiles. After the first, mass is 1.5 and mixed is 7.5. The second has a larger "
        "score, so both are halved before it is added. The output is 6.75 / 2.25 = 3.",
        height=7.2,
    )
    diagram.text(0.3, 1.4, "score", align="left")
    diagram.text(0.3, 2.2, "value", align="left")
    tiles = (
        (2.2, [["ln 1", "ln 2"], ["9", "3"]], "weights ½, 1", "largest = ln 2\nmass = 1.5\nmixed = 7.5"),
        (10, [["ln 4", "ln 2"], ["1", "4"]], "weights 1, ½", "largest = ln 4\nmass = 0.75 + 1.5\nmixed = 3.75 + 3"),
    )
    for number, (left, labels, weights, totals) in enumerate(tiles, start=1):
        diagram.text(left + 2.2, 0.5, f"tile {number}", weight="bold")
        diagram.grid(left + 0.6, 1, [[KEY] * 2, [VALUE] * 2], labels, cell=(1.6, 0.8), size=10)
        diagram.arrow((left + 2.2, 2.6), (left + 2.2, 4.4))
        diagram.text(left + 2.4, 3.5, weights, align="left")
        diagram.box(left, 4.4, 4.4, 2.2, totals)
    diagram.arrow((6.6, 5.5), (10, 5.5))
    diagram.text(8.3, 5, "shrink = ½")
    diagram.arrow((14.4, 5.5), (15.8, 5.5))
    diagram.box(15.8, 4.4, 3.9, 2.2, "mixed / mass\n= 6.75 / 2.25\n= 3", NEW)
    return diagram


def programs_and_pointers() -> Diagram:
    diagram = Diagram(
        "Left: each program takes a tile of queries and walks along the tiles of keys. Right: the offsets of a last "
        "tile of keys, whose rows past the end of the tensor are masked.",
        height=7.6,
    )
    diagram.text(5.2, 0.5, "Programs share out the queries", 11, weight="bold")
    diagram.text(6.3, 1.5, "tiles of keys")
    for program in range(3):
        top = 2 + 1.5 * program
        diagram.box(0.3, top, 2.6, 1.2, f"program {program}", QUERY)
        diagram.grid(3.3, top, [[KEY] * 3], cell=(2, 1.2))
        diagram.arrow((3.8, top + 0.6), (8.9, top + 0.6))
    diagram.text(4.9, 6.9, "Each loops over the keys, with its own totals.", 9)

    diagram.text(15.2, 0.5, "Offsets pick out a tile", 11, weight="bold")
    diagram.text(15.2, 1.5, "S = 6, D = 4, TILE = 4, start = 4")
    offsets = [[4 * key + channel for channel in range(4)] for key in range(4, 8)]
    diagram.grid(12.4, 2.1, [[KEY] * 4] * 2 + [[EMPTY] * 4] * 2, offsets)
    for row, key in enumerate(range(4, 8)):
        diagram.text(12.2, 2.6 + row, f"key {key}", align="right")
        diagram.text(16.7, 2.6 + row, "loaded" if key < 6 else "masked: gives 0", 9, "left")
    diagram.text(15.2, 6.9, "offset = key × D + channel", 9)
    return diagram


def spans() -> Diagram:
    diagram = Diagram(
        "Two KV heads of ten slots, in spans of four, make six programs. Each reads its span once for a whole group of "
        "query heads. The last span reaches past the cache, and a merge joins each head's parts.",
        height=6.8,
    )
    for span in range(3):
        diagram.text(6 + 4.2 * span, 0.5, f"span {span}", weight="bold")
    for kv_head in range(2):
        top = 1.2 + 2.4 * kv_head
        diagram.box(0.3, top, 3, 1.4, f"query heads\n{3 * kv_head} to {3 * kv_head + 2}", QUERY, size=9)
        diagram.arrow((3.3, top + 0.7), (4.2, top + 0.7))
        for span in range(3):
            slots = range(4 * span, 4 * span + 4)
            colours = [KEY if slot < 10 else EMPTY for slot in slots]
            labels = [slot if slot < 10 else "×" for slot in slots]
            diagram.grid(4.2 + 4.2 * span, top + 0.25, [colours], [labels], cell=(0.9, 0.9))
            diagram.text(6 + 4.2 * span, top + 1.6, f"program ({kv_head}, {span})", 9)
        diagram.arrow((16.2, top + 0.7), (17.1, top + 0.7))
        diagram.box(17.1, top, 2.6, 1.4, "merge the\nthree parts", NEW, size=9)
    diagram.text(10, 6.2, "G = 2, GROUP = 3, S = 10, SPAN = 4. The slots marked × are masked.", 9)
    return diagram
