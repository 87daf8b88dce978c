import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import unbitrium_flwr

HEAVY = ("torch", "ray", "flwr_datasets", "datasets", "pandas", "matplotlib", "scipy", "sklearn")


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def without_extras(code):
    return python(f"import sys; sys.modules.update(dict.fromkeys({HEAVY!r}))\n{code}")


def test_importing_the_package_and_the_command_loads_nothing_heavy():
    loaded = f"{{*sys.modules}} & {{'flwr', 'numpy', *{HEAVY!r}}}"
    assert python(f"import sys, unbitrium_flwr.cli; print({loaded})") == "set()\n"


def test_the_base_install_has_all_that_a_deployment_needs():
    code = """
from unbitrium_flwr import DriftController, DriftStrategy, LegacyDriftStrategy
from unbitrium_flwr.partitioning import MoDMSampler, parse_mixture
from unbitrium_flwr.strategies import FedNova, Scaffold
from unbitrium_flwr.training import LocalSettings, nova_steps
print(len(MoDMSampler.from_mixture(parse_mixture("bimodal", 2), 3).partition([0, 1] * 30)))
"""
    assert without_extras(code) == "3\n"


@pytest.mark.parametrize(
    "code",
    [
        "from unbitrium_flwr.partitioning import MoDM",
        "from unbitrium_flwr.training import ProximalTerm",
        "from unbitrium_flwr.study import write_report",
    ],
)
def test_a_missing_extra_gives_the_line_that_installs_it(code):
    assert without_extras(code).endswith('pip install ".[simulation]"\n')


def test_a_report_asks_only_for_its_own_extra():
    code = "from unbitrium_flwr.cli import main; main(['report', '.'])"
    assert without_extras(code).endswith('pip install ".[report]"\n')


def test_the_version_is_that_of_the_project():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    said = without_extras("from unbitrium_flwr.cli import main; main(['--version'])")
    assert said == f"unbitrium-flwr {project['version']}\n"
    assert unbitrium_flwr.__version__ == project["version"]
