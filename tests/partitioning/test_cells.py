"""Arrow reads the even files and pandas the rest. Which one did must never show."""

import random

from unbitrium_flwr.partitioning.tables.cells import _any_lines, _even_lines

CELLS = ["", "a", " 1 ", "NA", '"a,b"', '"a""b"', '"a"b', 'a"b', '"', ' "a"', '"a\nb"', '""', "\\"]


def test_both_parsers_give_the_same_cells():
    rng, compared = random.Random(0), 0
    for _ in range(1000):
        lines = [",".join(rng.choices(CELLS, k=2)) for _ in range(rng.randint(1, 3))]
        text = rng.choice(["\n", "\n", "\n\n"]).join(lines) + rng.choice(["", "\n"])
        if fast := _even_lines(text, ","):
            cells, widths = _any_lines(text, ",")
            stripped = [table.map(str.strip).to_numpy().tolist() for table in (fast[0], cells)]
            assert stripped[0] == stripped[1], text
            assert fast[1].to_dict() == widths.to_dict(), text
            compared += 1
    assert compared > 200
