"""Count files as people save them."""

import pytest

from unbitrium_flwr.partitioning.fitting.count_file import read_counts

COUNTS = [[1200, 0, 7], [3, 45, 6], [9, 8, 20], [5, 1, 1]]
NAMES = ["ant", "bee", "cat"]
CLEAN = "client,ant,bee,cat\na,1200,0,7\nb,3,45,6\nc,9,8,20\nd,5,1,1\n"
BARE = "1200,0,7\n3,45,6\n9,8,20\n5,1,1\n"
INDEXED = "0,1200,0,7\n1,3,45,6\n2,9,8,20\n3,5,1,1\n"
CELLS = [
    (client, name, count)
    for client, row in zip("abcd", COUNTS, strict=True)
    for name, count in zip(NAMES, row, strict=True)
]


def read(tmp_path, content):
    path = tmp_path / "counts.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    counts, names = read_counts(path)
    return counts.tolist(), names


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
    "total column": "id,n,ant,bee,cat\n7,1207,1200,0,7\n4,54,3,45,6\n9,37,9,8,20\n2,7,5,1,1\n",
    "header again": CLEAN.replace("c,9", "client,ant,bee,cat\nc,9"),
    "no client column": "ant,bee,cat\n" + BARE,
    "numpy": "# ant bee cat\n" + BARE.replace(",", " "),
    "pandas": ",ant,bee,cat\n" + INDEXED,
    "transposed": "class,a,b,c,d\nant,1200,3,9,5\nbee,0,45,8,1\ncat,7,6,20,1\n",
    "long": "Client,Label,Count,Note\n" + "".join(f"{c},{n},{k},\n" for c, n, k in CELLS if k),
    "samples": "label,user_id\n" + "".join(f"{n},{c}\n" * k for c, n, k in CELLS),
}


@pytest.mark.parametrize("content", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_the_same_table_in_another_form(tmp_path, content):
    assert read(tmp_path, content) == (COUNTS, NAMES)


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (BARE, None),
        (CLEAN.partition("\n")[2], None),
        ("0,1,2\n" + BARE, ["0", "1", "2"]),
        ("Partition ID,0,1,2\n" + INDEXED, ["0", "1", "2"]),
        ("Klinik,1,2,3\n" + INDEXED, ["1", "2", "3"]),
        (",3,5,70\n" + INDEXED, ["3", "5", "70"]),
    ],
)
def test_numbered_or_unnamed_classes(tmp_path, content, names):
    assert read(tmp_path, content) == (COUNTS, names)


def test_a_client_is_not_taken_for_a_header(tmp_path):
    assert read(tmp_path, "a,b,c\n0,1,2\n" + BARE)[0] == [[0, 1, 2], *COUNTS]
    assert read(tmp_path, ",4,9\n" + BARE)[0] == [[0, 4, 9], *COUNTS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "a row for each client"),
        (CLEAN.replace("45", "n/a"), "line 3: 'n/a' is not a count"),
        (CLEAN.replace("45", "-4"), "line 3: '-4' is not a count"),
        (CLEAN.replace("45", "0.45"), "no shares"),
        (CLEAN.replace("1200", "1.200"), "line 2: '1.200' is not a count"),
        (CLEAN.replace("1200", "1,200"), "line 2 has 5 cells"),
        (CLEAN.replace("3,45,6", "3,45"), "line 3 has 3 cells"),
        (CLEAN.replace("cat", "Bee"), "a class appears twice"),
        (CLEAN.replace("cat", "total"), "'total' is not the sum"),
        (INDEXED, "counts up like client numbers"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("client,label,count\na,ant,1\nb,,2\nb,bee,2\n", "line 3 has no client or no label"),
    ],
)
def test_a_doubtful_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)
