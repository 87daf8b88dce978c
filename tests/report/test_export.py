import shutil
import string
import subprocess

import pytest

from unbitrium_flwr.report.tables.export import latex_table

ROWS = [{"Arm": "[a] λ-2", "Worst 10% accuracy (%)": "-3.1 [-4, +1e-05]"}]


def test_latex_gets_minus_signs_greek_letters_and_narrow_titles():
    lines = latex_table(ROWS, "").splitlines()
    assert r"Arm & \shortstack[r]{Worst 10\%\\accuracy (\%)} \\" in lines
    assert r"{[}a] $\lambda$-2 & $-$3.1 {[}$-$4, +1e-05] \\" in lines


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_wide_table_of_odd_names_compiles_and_fits_the_text(tmp_path):
    names = string.punctuation.replace("$", "") + "".join(map(chr, range(0x3B1, 0x3CA)))
    table = latex_table([ROWS[0] | {"Arm": names * 2}], "5% † ±")
    packages = table.splitlines()[0].removeprefix("% Needs ")
    document = rf"\documentclass{{article}}{packages}\begin{{document}}{table}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-halt-on-error", "-draftmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, input=b"", capture_output=True, check=False)
    assert done.returncode == 0 and b"Overfull" not in done.stdout, done.stdout
