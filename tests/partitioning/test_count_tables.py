"""Count files as people save them."""

import io

import numpy as np
import pandas as pd
import pytest

from unbitrium_flwr.cli import main
from unbitrium_flwr.partitioning.fitting.counts import Layout, read_counts

COUNTS = [[1200, 0, 7], [3, 45, 6], [9, 8, 20], [5, 1, 1]]
NAMES = ["ant", "bee", "cat"]
CLEAN = "client,ant,bee,cat\na,1200,0,7\nb,3,45,6\nc,9,8,20\nd,5,1,1\n"
BARE = "1200,0,7\n3,45,6\n9,8,20\n5,1,1\n"
INDEXED = "0,1200,0,7\n1,3,45,6\n2,9,8,20\n3,5,1,1\n"
WITH_TOTALS = "client,n,ant,bee,cat\n7,1207,1200,0,7\n4,54,3,45,6\n9,37,9,8,20\n2,7,5,1,1\n"
CELLS = [
    (client, name, count)
    for client, row in zip("abcd", COUNTS, strict=True)
    for name, count in zip(NAMES, row, strict=True)
]


def read(tmp_path, content, **options):
    path = tmp_path / "counts.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    counts = read_counts(path, Layout(**options))
    return counts.table.tolist(), counts.class_names


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "excel": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "title": "Label counts, spring,,\nClients,4,,\n,,,\n" + CLEAN + "\nSource: survey\n",
    "comment": "# exported, at noon\n" + CLEAN,
    "margin": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "empty zero": CLEAN.replace(",0,", ",,"),
    "thousands": CLEAN.replace("1200", '"1,200"'),
    "decimals": CLEAN.replace("45", "45.0").replace("1200", "1.2e+03"),
    "total row": CLEAN + "Total,1217,54,34\n",
    "unnamed total row": CLEAN + ",1217,54,34\n",
    "total row first": CLEAN.replace("a,1200", "Everyone,1217,54,34\na,1200"),
    "subtotals": CLEAN.replace("c,9", "north,1203,45,13\nc,9") + "south,14,9,21\nall,1217,54,34\n",
    "total column": WITH_TOTALS,
    "both totals": WITH_TOTALS + "x,1305,1217,54,34\n",
    "other names": CLEAN.replace("client", "Klinik"),
    "row numbers": "site,ant,bee,cat\n" + INDEXED + "Total,1217,54,34\n",
    "text column": "".join(f"{line},x{n}\n" for n, line in enumerate(CLEAN.splitlines())),
    "header again": CLEAN.replace("c,9", "client,ant,bee,cat\nc,9"),
    "pandas": ",ant,bee,cat\n" + INDEXED,
    "transposed": "class,a,b,c,d\nant,1200,3,9,5\nbee,0,45,8,1\ncat,7,6,20,1\n",
    "long": "Client,Label,Count,Note\n" + "".join(f"{c},{n},{k},\n" for c, n, k in CELLS if k),
    "samples": "label,client\n" + "".join(f"{n},{c}\n" * k for c, n, k in CELLS),
}


@pytest.mark.parametrize("content", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_the_same_table_in_another_form(tmp_path, content):
    assert read(tmp_path, content) == (COUNTS, NAMES)


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (BARE, None),
        (INDEXED, None),
        ("0,1,2\n" + BARE, ["0", "1", "2"]),
        ("Partition ID,0,1,2\n" + INDEXED, ["0", "1", "2"]),
        ("Klinik,1,2,3\n" + INDEXED, ["1", "2", "3"]),
        ("client,3,5,70\n" + INDEXED, ["3", "5", "70"]),
    ],
)
def test_numbered_or_unnamed_classes(tmp_path, content, names):
    assert read(tmp_path, content) == (COUNTS, names)


def test_a_client_is_not_taken_for_a_header(tmp_path):
    assert read(tmp_path, "a,b,c\n0,1,2\n" + BARE, client_column="none")[0] == [[0, 1, 2], *COUNTS]
    assert read(tmp_path, ",4,9\n" + BARE, header=False)[0] == [[0, 4, 9], *COUNTS]


def test_a_total_is_known_by_its_sum_and_not_its_name(tmp_path):
    named = CLEAN.replace("ant", "ALL").replace("bee", "total").replace("\nd,", "\nSum,")
    assert read(tmp_path, named) == (COUNTS, ["ALL", "total", "cat"])


def samples(header, line):
    rows = [("abcd".index(c), NAMES.index(name)) for c, name, count in CELLS for _ in range(count)]
    return header + "\n" + "".join(line(n, *row) + "\n" for n, row in enumerate(rows))


def pairs(header, line):
    return header + "\n" + "".join(line(*cell) + "\n" for cell in CELLS)


ONE_HOT = ["1,0,0", "0,1,0", "0,0,1"]
SITE_AND_KIND = {"client_column": "site", "label_column": "kind"}
AMBIGUOUS = {
    "ids": (
        "ward,ant,bee,cat\n17,1200,0,7\n4,3,45,6\n90,9,8,20\n23,5,1,1\n",
        "--client-column 'ward'",
        {"client_column": "ward"},
    ),
    "no ids": ("ant,bee,cat\n" + BARE, "--client-column none", {"client_column": "none"}),
    "numpy": (
        "# ant bee cat\n" + BARE.replace(",", " "),
        "--client-column none",
        {"client_column": "none"},
    ),
    "no header": (CLEAN.partition("\n")[2], "--no-header", {"header": False}),
    "turned": (
        ",a,b,c,d\nant,1200,3,9,5\nbee,0,45,8,1\ncat,7,6,20,1\n",
        "--classes-in rows",
        {"classes_in": "rows"},
    ),
    "a further id": (
        "client,no,ant,bee,cat\n" + "".join(f"c{line[0]},{line}\n" for line in INDEXED.split()),
        "--ignore-columns",
        {"ignore_columns": ["no"]},
    ),
    "one-hot samples": (
        samples("image,A,B,C,kind,site", lambda n, c, y: f"i{n},{ONE_HOT[y]},{y},{c}"),
        "--label-column",
        SITE_AND_KIND,
    ),
    "numbered samples": (
        samples("site,image,kind", lambda n, c, y: f"{c},{7000 + n},{y}"),
        "--client-column",
        SITE_AND_KIND,
    ),
    "label first": (
        samples("label,score,site", lambda n, c, y: f"{y},,{c}.0"),
        "--client-column",
        {"client_column": "site"},
    ),
    "named pairs": (
        pairs("site,kind,n", "{},{},{}".format),
        "--count-column",
        SITE_AND_KIND | {"count_column": "n"},
    ),
    "numbered pairs": (
        pairs("site,kind,n", lambda c, name, k: f"{ord(c)},{NAMES.index(name)},{k}"),
        "--count-column",
        SITE_AND_KIND | {"count_column": "n"},
    ),
    "unnamed counts": (
        pairs("client,label,n", "{},{},{}".format),
        "--count-column",
        {"count_column": "n"},
    ),
}


@pytest.mark.parametrize(("content", "option", "layout"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_an_ambiguous_table_names_the_option_that_settles_it(tmp_path, content, option, layout):
    with pytest.raises(ValueError, match=option):
        read(tmp_path, content)
    assert read(tmp_path, content, **layout)[0] == COUNTS


@pytest.mark.parametrize("seed", range(12))
def test_plain_tables_of_any_shape_are_taken_as_they_are(tmp_path, seed):
    rng = np.random.default_rng(seed)
    clients, classes = rng.choice([5, 30, 200]), rng.choice([2, 4, 40])
    shares = rng.dirichlet(np.full(classes, rng.choice([0.1, 5])), clients)
    counts = rng.multinomial(rng.integers(5, rng.choice([20, 900]), clients), shares)
    frame = pd.DataFrame(counts, rng.permutation(9999)[:clients], [f"k{c}" for c in range(classes)])
    assert read(tmp_path, frame.to_csv(index_label="client")) == (counts.tolist(), list(frame))


def test_parquet_with_its_index(tmp_path):
    pd.read_csv(io.StringIO(CLEAN), index_col=0).to_parquet(tmp_path / "counts.parquet")
    counts = read_counts(tmp_path / "counts.parquet")
    assert (counts.table.tolist(), counts.class_names) == (COUNTS, NAMES)


def test_the_command_says_how_it_read_the_table(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(WITH_TOTALS.replace("client", "ward"))
    assert main(["fit", str(tmp_path / "a.csv"), "--client-column", "ward"]) == 0
    assert capsys.readouterr().out.splitlines()[:4] == [
        "Each row is a client, named in column 'ward'. Each other column is a class.",
        "Left out column 'n': the total of others.",
        "Clients: 4",
        "Classes: 3 (ant, bee, cat)",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "expected a table"),
        (CLEAN.replace("45", "n/a"), "line 3, column 'bee': 'n/a' is not a count"),
        (CLEAN.replace("45", "-4"), "'-4' is not a count"),
        (CLEAN.replace("45", "0.45"), "no shares"),
        (CLEAN.replace("1200", "1.200"), "'1.200' is not a count"),
        (CLEAN.replace("1200", "1.000"), "'1.000' is not a count"),
        (CLEAN.replace("1200", "1,200"), "line 2 has 5 cells"),
        (CLEAN.replace("3,45,6", "3,45"), "line 3 has 3 cells"),
        (CLEAN.replace("cat", "Bee"), "'bee' and 'Bee' look like one class"),
        (CLEAN.replace("cat", "bee"), "names the column 'bee' twice"),
        (CLEAN.replace("\nd,", "\na,"), "line 5, column 'client': 'a' has a row already"),
        (WITH_TOTALS.replace("37", "38"), "column n is the total of the others, except in line 4"),
        ("client,a,b,c\nx,33,33,33\ny,10,20,70\n", "--not-percentages"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("client,label,count\na,ant,1\nb,,2\nb,bee,2\n", "line 3, column 'label': '' is no class"),
    ],
)
def test_a_doubtful_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)
