"""The diagrams of lesson 15: pages and continuous batching."""

from minigpt.course.drawing import EMPTY, KEY, LATENT, NEW, PLAIN, QUERY, VALUE, Diagram


def pool() -> Diagram:
    diagram = Diagram("Request A holds pages 3 and 0 of the pool, and request B holds page 2.", 20, 6.6)
    pages = [(KEY, ["4", "5"]), (EMPTY, []), (VALUE, ["0", "1", "2"]), (KEY, ["0", "1", "2", "3"])]
    for page, (colour, positions) in enumerate(pages):
        x = 1 + 4.6 * page
        unused = 4 - len(positions)
        diagram.grid(x, 3.8, [[colour] * len(positions) + [EMPTY] * unused], [positions + [""] * unused])
        diagram.text(x + 2, 5.3, f"page {page}")
        diagram.text(x + 2, 6, f"slots {4 * page} to {4 * page + 3}", size=8)
    diagram.text(5.7, 1, "A's table", align="right")
    diagram.grid(6, 0.5, [[KEY, KEY]], [["3", "0"]])
    diagram.text(14.7, 1, "B's table", align="right")
    diagram.grid(15, 0.5, [[VALUE]], [["2"]])
    for start, page in ((6.5, 3), (7.5, 0), (15.5, 2)):
        diagram.arrow((start, 1.5), (3 + 4.6 * page, 3.8))
    return diagram


def batching() -> Diagram:
    diagram = Diagram("Four requests take nine steps in static batches of two, and six in a continuous one.", 20, 7.2)
    colours = {"A": KEY, "B": QUERY, "C": VALUE, "D": LATENT, " ": EMPTY}
    for y, name, rows in ((0.9, "static", ["AA    CCC", "BBBBBBD  "]), (4.3, "continuous", ["AACCCD", "BBBBBB"])):
        diagram.text(3.6, y + 1, name, align="right")
        diagram.grid(4, y, [[colours[each] for each in row] for row in rows], rows, cell=(1.6, 1), size=10)
    diagram.text(4, 0.4, "one column for each step", size=9, align="left")
    return diagram


def life_of_a_request() -> Diagram:
    diagram = Diagram("A request waits, is admitted and runs. Then it ends, or is pre-empted and waits again.", 20, 5.6)
    for x, name, colour in ((0.5, "waiting\nholds no pages", PLAIN), (8, "running\none token a step", NEW)):
        diagram.box(x, 1.4, 4, 1.8, name, colour)
    diagram.box(15.5, 1.4, 4, 1.8, "finished\nholds no pages", VALUE)
    diagram.arrow((4.5, 2.3), (8, 2.3))
    diagram.text(6.25, 1.8, "admitted", size=9)
    diagram.arrow((12, 2.3), (15.5, 2.3))
    diagram.text(13.75, 1.8, "last token", size=9)
    diagram.text(10, 0.8, "takes a page whenever its last one is full", size=9)
    diagram.arrow((10, 3.2), (2.5, 3.2), bend=-0.3)
    diagram.text(6.25, 4.9, "pre-empted: it frees its pages, and keeps its tokens", size=9)
    return diagram
