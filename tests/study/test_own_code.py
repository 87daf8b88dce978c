"""A run's identity covers all of the user's code that it loads."""

import sys

import pytest

from tests.in_process import run_study_here
from tests.study.tiny import TINY
from unbitrium_flwr.app.user_code import code_fingerprints, imported_afresh
from unbitrium_flwr.study import run_study

PATH_TRICK = """import pathlib, sys
sys.path.append(str(pathlib.Path(__file__).parents[1] / "common"))
import own_width
"""
# The model's module, and the file that it loads.
WAYS_TO_IMPORT = {
    "plain": ("import own_width", "code/own_width.py"),
    "in a function": ("def f():\n    from own_width import WIDTH", "code/own_width.py"),
    "two steps away": ("import own_between", "code/own_width.py"),
    "relative": ("from own_package.inner import a", "code/own_package/width.py"),
    "a package's init": ("import own_package.inner.a", "code/own_package/__init__.py"),
    "a folder without init": ("from own_loose import width", "code/own_loose/width.py"),
    "by name": ("def f(n):\n    return __import__('own_' + n)", "code/own_width.py"),
    "through sys.path": (PATH_TRICK, "common/own_width.py"),
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def fingerprint(folder):
    with imported_afresh(["own_net:build"], str(folder / "code")):
        return code_fingerprints({"model": "own_net:build"}, str(folder / "code"))


@pytest.mark.parametrize(("imports", "file"), WAYS_TO_IMPORT.values(), ids=WAYS_TO_IMPORT)
def test_an_edit_counts_however_its_module_is_imported_and_a_comment_does_not(
    tmp_path, imports, file
):
    others = {
        "code/own_net.py": f"{imports}\ndef build(): ...",
        "code/own_between.py": "from own_width import *",
        "code/own_package/inner/a.py": "from .. import width",
    }
    write(tmp_path, others | {file: "WIDTH = max(1, 2)"})
    before, search_path = fingerprint(tmp_path), list(sys.path)
    write(tmp_path, {file: '"""Why."""\r\n\r\nWIDTH = max(\r\n\t1,  # at least\r\n\t2,\r\n)\r\n'})
    assert fingerprint(tmp_path) == before
    write(tmp_path, {file: "WIDTH = max(1, 2.0)"})
    assert fingerprint(tmp_path) != before
    assert sys.path == search_path and "own_net" not in sys.modules


def test_a_module_that_is_not_loaded_does_not_count_and_python_versions_agree(tmp_path):
    write(tmp_path, {"code/own_net.py": "import torch\ndef build(a, *, b=1):\n    return f'{a!r}'"})
    write(tmp_path, {"code/plots.py": "print(1)"})
    assert fingerprint(tmp_path)["code of the model"][:16] == "232da3b909aa15a0"


NET = "from torch import nn\nimport second_width\ndef build(shape, classes):\n    return {}\n"
DATA = """import numpy as np, second_seed
def load(data_dir):
    x = np.random.default_rng(second_seed.SEED).normal(size=(60, 3))
    return (x[:40], x[:40].argmax(1)), (x[40:], x[40:].argmax(1))
"""
OWN = TINY | {"model": "second_net:build", "dataset": "second_data:load"}


@pytest.fixture
def project(tmp_path):
    net = NET.format("nn.Linear(3, classes, bias=second_width.BIAS)")
    write(tmp_path, {"second_net.py": net, "second_data.py": DATA})
    write(tmp_path, {"second_width.py": "BIAS = True", "second_seed.py": "SEED = 0"})
    yield OWN | {"code-dir": str(tmp_path)}
    for name in [name for name in sys.modules if name.startswith("second_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"second_width.py": "BIAS = False"}, "the code of the model changed"),
        ({"second_seed.py": "SEED = 10"}, "the data changed"),
    ],
)
def test_a_second_call_in_one_process_sees_an_edit(tmp_path, project, edit, message):
    run_study_here(project, tmp_path / "out")
    write(tmp_path, edit)
    with pytest.raises(ValueError, match=message):
        run_study(project, tmp_path / "out")


@pytest.mark.parametrize(
    ("files", "config", "message"),
    [
        ({"second_width.py": "x = 1\nBIAS = (True"}, {}, r"second_width\.py, line 2: .*\n +BIAS"),
        ({}, {"model": "second_net:biuld"}, "defines no 'biuld'. Did you mean 'build'"),
        ({"second_net.py": NET.format("1 / 0")}, {}, r"(?s)second_net\.py.*4.*1 / 0"),
        ({"second_net.py": NET.format("nn.Linear(9, classes)")}, {}, "shapes cannot be multiplied"),
        ({}, {"num-clients": 41}, "41"),
    ],
)
def test_a_mistake_shows_before_any_process_starts(tmp_path, project, files, config, message):
    write(tmp_path, files)
    with pytest.raises(ValueError, match=message):
        run_study(project | config, tmp_path / "out")
    assert not list(tmp_path.glob("out/[!.]*"))
