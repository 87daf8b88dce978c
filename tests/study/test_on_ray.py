"""The `study` command on real Flower and Ray. Every way to run it gives the same bits."""

import ipaddress
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import grpc
import psutil
import pytest
import tomli_w

from tests.in_process import results, run_study_here
from tests.private_flower import ROOT, free_port
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.study import load_rounds

pytestmark = pytest.mark.flower

ROUNDS = 30
STUDY = {
    "model": "own_model:build",
    "num-server-rounds": ROUNDS,
    "arms": [{}, {"strategy": "scaffold"}, {"controller": "default", "lr": 20}],
}
OWN_MODEL = """
from torch import nn
def build(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Dropout(0.1), nn.Linear(16, classes))
"""
FAILS_ON_RAY = """
import ray
from torch import nn
def build(shape, classes):
    assert not ray.is_initialized(), "only in a worker"
    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes))
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "own_model.py").write_text(OWN_MODEL)
    (folder / "study.toml").write_text(tomli_w.dumps(STUDY))
    return folder / "study.toml"


@pytest.fixture(scope="module")
def unbroken(config):
    run_study_here(config, config.parent / "unbroken")
    assert load_rounds(config.parent / "unbroken")["control-discarded"].sum() > 0
    return all_results(config.parent / "unbroken")


def all_results(out):
    return [results(run.store(out)) for run in Manifest.read(out).runs]


def study(flower, config, *options, name="run", out="out"):
    flower.start(name, "unbitrium-flwr", "study", str(config), "--out", out, *options)


def exit_status(flower, name="run"):
    flower.output(name)
    return flower.processes[name].returncode


def behind_a_dead_proxy(flower):
    port = free_port()
    flower.env = {k: v for k, v in flower.env.items() if not k.lower().endswith("_proxy")}
    flower.env |= dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{port}")
    return port


def test_a_study_survives_ctrl_c_a_kill_and_a_full_disk(flower, config, unbroken):
    out = flower.folder / "out"

    def scaffold_rounds():
        return sum(p.read_text().count("\n") for p in out.glob("runs/scaffold*/rounds.jsonl"))

    for signal_number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        goal = scaffold_rounds() + 4
        study(flower, config)
        if signal_number == signal.SIGINT:
            flower.wait_until((out / "manifest.json").exists)
            study(flower, config, name="second")
            assert exit_status(flower, "second") == 1
            assert "another process is using" in flower.log("second")
        flower.wait_until(lambda goal=goal: scaffold_rounds() >= goal)
        flower.processes["run"].send_signal(signal_number)
        assert exit_status(flower) == status
        flower.wait_until(lambda: not flower.living(), seconds=10)
        assert scaffold_rounds() < ROUNDS

    if sys.platform == "linux":
        (folder,) = out.glob("runs/scaffold*")
        (folder / "checkpoint.safetensors.partial").unlink(missing_ok=True)
        (folder / "checkpoint.safetensors.partial").symlink_to("/dev/full")
        study(flower, config)
        assert exit_status(flower) == 1
        assert "No space left on device" in flower.log("run")

    study(flower, config)
    assert exit_status(flower) == 0, flower.log("run")
    assert all_results(out) == unbroken


def check_that_ray_needs_its_token(command):
    started = {process.name(): process for process in command.children(recursive=True)}
    assert not any(name.startswith("flower") for name in started)  # A SuperLink has no token.
    (port,) = {c.laddr.port for c in started["gcs_server"].net_connections() if not c.raddr}
    token = started["gcs_server"].environ()["RAY_AUTH_TOKEN"]
    assert not any(token in " ".join(process.cmdline()) for process in started.values())
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        ask = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")
        assert ask(b"", metadata=[("authorization", f"Bearer {token}")], timeout=30)
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            ask(b"", timeout=30)


def test_two_studies_run_at_once_on_any_number_of_workers(flower, config, unbroken):
    for workers in "13":
        study(flower, config, "--workers", workers, name=workers, out=workers)
    flower.wait_until(lambda: list(flower.folder.glob("1/runs/*/rounds.jsonl")))
    check_that_ray_needs_its_token(psutil.Process(flower.processes["1"].pid))
    for workers in "13":
        assert exit_status(flower, workers) == 0, flower.log(workers)
        out = flower.folder / workers
        assert all_results(out) == unbroken
        assert Manifest.read(out).launches[0]["hardware"]["workers"] == int(workers)
    assert not flower.living()


def test_a_study_runs_on_a_ray_cluster_of_two_nodes(flower, config, unbroken):
    # Ray swaps 127.0.0.1 for the machine's outward address, but takes this one as it is.
    address = f"127.0.0.2:{free_port()}"
    flower.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as scratch:
        node = ("ray", "start", "--block", "--num-cpus=1", "--node-ip-address=127.0.0.2")
        head = ("--head", "--include-dashboard=false", f"--port={address.partition(':')[2]}")
        flower.start("head", *node, *head, f"--temp-dir={scratch}")
        flower.wait_until(lambda: "Ray runtime started" in flower.log("head"))
        # With a cache of its own, this node must decode the data as another machine would.
        other_cache = flower.folder / "other-cache"
        flower.start("node", *node, f"--address={address}", XDG_CACHE_HOME=str(other_cache))
        flower.wait_until(lambda: "Ray runtime started" in flower.log("node"))
        study(flower, config, "--ray-address", address)
        assert exit_status(flower) == 0, flower.log("run")
        (busy := flower.folder / "busy").mkdir()
        script = Path(__file__).with_name("small_head.py")
        flower.start("small", sys.executable, str(script), address, str(busy))
        assert exit_status(flower, "small") == 0, flower.log("small")
        assert sorted(Counter(path.stem for path in busy.iterdir()).values()) == [3, 3]
        assert not flower.ended("head") and not flower.ended("node")
        flower.close()
    assert all_results(flower.folder / "out") == unbroken
    assert list(other_cache.glob("unbitrium-flwr/decoded-*/*/0.npy"))


def test_a_study_runs_through_the_users_superlink_and_names_a_failure(flower, config, unbroken):
    flower.start_superlink("--simulation")
    behind_a_dead_proxy(flower)
    study(flower, config, "--superlink", "test")
    assert exit_status(flower) == 0, flower.log("run")
    assert all_results(flower.folder / "out") == unbroken

    (flower.folder / "fails_on_ray.py").write_text(FAILS_ON_RAY)
    (flower.folder / "bad.toml").write_text("model = 'fails_on_ray:build'")
    study(flower, "bad.toml", "--superlink", "test", out="bad")
    assert exit_status(flower) == 1
    assert re.search(r"(?s)error: A client failed: .*only in a worker", flower.log("run"))


def test_the_quickstart_is_a_good_guest(flower):
    """Watch every socket call of the README's command under `uv run`, in a network namespace."""
    isolate = ["unshare", "--net", "--map-root-user"]
    tools = all(map(shutil.which, ("unshare", "ip", "strace")))
    if not tools or subprocess.run([*isolate, "true"], check=False).returncode:
        pytest.skip("needs strace, ip and network namespaces")
    command = re.search(r"unbitrium-flwr study configs/.*", (ROOT / "README.md").read_text())[0]
    traced = "bind,connect,sendto,sendmsg,sendmmsg,execve"
    watch = f"strace -f --seccomp-bpf -o calls -e trace={traced} -s 0"
    command = f"uv run --no-project --python {sys.executable} {command}"
    proxy = behind_a_dead_proxy(flower)
    # The study must see to these itself.
    (flower.folder / "ray_bootstrap_config.yaml").unlink()
    flower.env = {k: v for k, v in flower.env.items() if not k.startswith(("FLWR_", "RAY_"))}
    shutil.copytree(ROOT / "configs", flower.folder / "configs")
    flower.start("run", *isolate, "sh", "-c", f"ip link set lo up && {watch} {command}")
    assert exit_status(flower) == 0, flower.log("run")

    output = flower.log("run")
    assert len(re.findall(r"drift mean \S+ max \S+ std \S+ .* severity \w+", output)) == 15 * 20
    assert "INFO" not in output
    assert len(list(flower.folder.glob("results/*/report.html"))) == 1
    assert not flower.living()
    assert not (flower.folder / ".flwr").exists()
    calls = (flower.folder / "calls").read_text()
    seen = set(re.findall(r'(\w+)\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    assert {("bind", "127.0.0.1"), ("connect", "127.0.0.1")} <= seen
    addresses = {ipaddress.ip_address(text.removeprefix("::ffff:")) for _, text in seen}
    assert all(address.is_loopback for address in addresses), seen
    assert f"htons({proxy})" not in calls
    assert len(re.findall(r'execve\("[^"]*/uv"', calls)) == 1
