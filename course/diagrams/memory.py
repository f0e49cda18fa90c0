"""The diagrams of lesson 13: why decoding is bound by memory."""

from minigpt.course.drawing import EMPTY, KEY, NEW, PLAIN, QUERY, VALUE, Diagram


def traffic() -> Diagram:
    diagram = Diagram("Prefill and decoding both fetch all the weights, but decoding uses each only once.", 20, 7.4)
    for y, title, tokens, uses in (
        (0.5, "Prefill", 6, "many multiplications"),
        (4.1, "Decoding", 1, "one multiplication"),
    ):
        diagram.text(0.5, y, title, size=11, align="left", weight="bold")
        diagram.box(0.5, y + 0.6, 5, 2, "all the weights,\nin the main memory", KEY)
        diagram.arrow((5.5, y + 1.6), (10, y + 1.6))
        diagram.text(7.75, y + 1.1, "the same bytes", size=9)
        diagram.box(10, y + 0.6, 5, 2, f"{uses}\nfor each weight", NEW)
        diagram.grid(15.6, y + 1.25, [[QUERY] * tokens], cell=(0.65, 0.7))
        diagram.text(15.6, y + 2.4, "tokens" if tokens > 1 else "token", size=9, align="left")
    return diagram


def bits() -> Diagram:
    diagram = Diagram("Four weights take 16 bytes as float32, and 4 bytes as codes beside one scale.", 20, 4.6)
    diagram.text(3, 1.2, "float32", align="right")
    diagram.grid(3.4, 0.7, [[KEY] * 4], [["0.50", "−1.27", "0.03", "0.81"]], cell=(4, 1), size=10)
    diagram.text(3, 3.2, "8 bits", align="right")
    diagram.grid(3.4, 2.7, [[VALUE] * 4], [["50", "−127", "3", "81"]], cell=(1, 1), size=8)
    diagram.text(8, 3.2, "×")
    diagram.box(8.6, 2.7, 4, 1, "0.01", PLAIN)
    diagram.text(13, 3.2, "one scale for the whole row", size=9, align="left")
    return diagram


def batches() -> Diagram:
    diagram = Diagram(
        "Beside the weights, the same memory holds two large caches or eight small ones. A step reads the same bytes "
        "either way, and gives two tokens or eight.",
        height=6,
    )
    for y, sequences in ((1.2, 2), (3.6, 8)):
        diagram.box(0.4, y, 14.2, 1.4, colour=EMPTY)
        diagram.box(0.6, y + 0.2, 4, 1, "weights", KEY)
        diagram.grid(4.8, y + 0.2, [[VALUE] * sequences], [["cache"] * sequences], cell=(9.6 / sequences, 1), size=8)
        diagram.arrow((14.6, y + 0.7), (15.6, y + 0.7))
        diagram.grid(15.7, y + 0.45, [[QUERY] * sequences], cell=(0.5, 0.5))
        diagram.text(15.7, y + 1.4, f"{sequences} tokens", size=9, align="left")
    diagram.text(7.5, 0.6, "the memory, all of which is read in one step")
    return diagram
