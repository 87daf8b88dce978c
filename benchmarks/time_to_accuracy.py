"""Time the way to tuned FedAvg's final accuracy on a skewed split. Up to 15 minutes.

`--tune` searches for the peers' values instead, on another seed and on validation rows.

Usage: python benchmarks/time_to_accuracy.py --data-dir DIR --blazefl PYTHON --pfl PYTHON
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from commands import OWN_LENET, as_in_a_plain_shell, print_head, print_row, timed_study
from peer_runs import Peers, as_peer_run, peer_arguments

from unbitrium_flwr.results.manifest import Manifest

ROUNDS = 40
WINDOW = 3  # One score is noisy on skewed data, so an accuracy is the mean of this many in a row.
CONFIG = OWN_LENET | {
    "dataset": "fashion-mnist",
    "mixture": "dirichlet:0.1",
    "num-clients": 100,
    "fraction-train": 0.1,
    "local-epochs": 1,
    "batch-size": 32,
    "num-server-rounds": ROUNDS,
    "eval-every": 2,
}
FEDAVG_LR = 0.25
BEST_SERVER = {"lr": 0.15, "server": "SGD", "server_options": {"lr": 1.0, "momentum": 0.5}}

ADAM = {"betas": [0.9, 0.99], "eps": 1e-3}
SERVERS = [
    *(
        ("SGD", {"lr": 1.0, "momentum": m, "nesterov": n})
        for m in (0.5, 0.8)
        for n in (False, True)
    ),
    *(("Adam", {"lr": lr, **ADAM}) for lr in (0.01, 0.03)),
]
CANDIDATES = [{"lr": lr} for lr in (0.06, 0.15, 0.25, 0.35)] + [
    {"lr": lr, "server": server, "server_options": options}
    for server, options in SERVERS
    for lr in (0.06, 0.15, 0.25)
]


def smoothed(curves):
    """From each run's accuracy by round to one curve."""
    return pd.DataFrame(curves).mean().rolling(WINDOW).mean()


def rounds_to(target, curve):
    reached = curve.index[curve >= target]
    return int(reached[0]) if len(reached) else None


def describe(candidate):
    options = ", ".join(f"{k}={v}" for k, v in candidate.get("server_options", {}).items())
    return f"`{candidate['server']}({options})`" if options else "FedAvg"


@dataclass
class OnPeer:
    peers: Peers
    peer: str
    values: dict

    def curves(self):
        runs = [as_peer_run(settings, **self.values) for settings in self.peers.settings]
        self.result = self.peers.run(self.peer, runs)
        return [{number: score for number, (_, score) in run.items()} for run in self.result.runs]

    def seconds_for(self, rounds):
        """A peer makes its runs one after the other, so their times add up."""
        return self.result.start_up + sum(run[rounds][0] for run in self.result.runs)


@dataclass
class Here:
    config: dict
    out: Path

    def curves(self):
        self.seconds = timed_study(self.config, self.out)
        curves = []
        for run in Manifest.read(self.out).runs:
            rows = run.store(self.out).rounds()
            scores = pd.Series({row["round"]: row.get("accuracy") for row in rows}).dropna()
            scored = range(CONFIG["eval-every"], ROUNDS + 1, CONFIG["eval-every"])
            curves.append(scores.reindex(scored, method="ffill").to_dict())  # It may stop early.
        return curves

    def seconds_for(self, rounds):
        """A study's runs overlap, so it is made again with that many rounds."""
        if rounds == ROUNDS:
            return self.seconds
        shorter = self.out.with_name(f"{self.out.name}-{rounds}")
        return timed_study(self.config | {"num-server-rounds": rounds}, shorter)


def compare(config, folder, arguments):
    peers, fedavg = Peers(config, folder, arguments), {"lr": arguments.fedavg_lr}
    peers.warm_up()
    on_peers = [f"{peer}, FedAvg" for peer in arguments.fedavg_on or peers.names]
    server, ours, auto = f"pfl, {describe(BEST_SERVER)}", "A study, FedAvg", "A study, `auto`"
    sides = {name: OnPeer(peers, name.partition(",")[0], fedavg) for name in on_peers} | {
        server: OnPeer(peers, "pfl", BEST_SERVER),
        ours: Here(config | fedavg, folder / "fedavg"),
        auto: Here(config | {"lr": arguments.auto_lr, "controller": "auto"}, folder / "auto"),
    }
    curves = {name: side.curves() for name, side in sides.items()}
    # FedAvg differs between the simulators only in the order of batches, so it gets one curve.
    pooled = smoothed([curve for name in (*on_peers, ours) for curve in curves[name]])
    target = pooled[ROUNDS]
    rounds = dict.fromkeys(sides, rounds_to(target, pooled))
    rounds |= {name: rounds_to(target, smoothed(curves[name])) for name in (server, auto)}
    seconds = {name: side.seconds_for(rounds[name] or ROUNDS) for name, side in sides.items()}
    fastest = min(seconds[name] for name in on_peers)

    time = f"Time for {arguments.seeds} seed{'s' * (arguments.seeds > 1)}"
    print_head("", "Final accuracy", f"Rounds to {target:.1%}", time, "Speed-up")
    for name in sides:
        cells = rounds[name], f"{seconds[name]:.1f} s", f"{fastest / seconds[name]:.2f}"
        missed = f"Over {ROUNDS}", f"Over {cells[1]}", ""
        final = smoothed(curves[name])[ROUNDS]
        print_row(name, f"{final:.1%}", *(cells if rounds[name] else missed))
    if rounds[auto]:
        print(
            f"\nThe simulator gives a factor of {fastest / seconds[ours]:.2f}, and `auto` one of "
            f"{seconds[ours] / seconds[auto]:.2f} in time and {rounds[ours] / rounds[auto]:.2f} "
            "in rounds."
        )


def tune(config, folder, arguments):
    peers = Peers(config | {"seeds": [100], "validation": 0.05}, folder, arguments)
    runs = [as_peer_run(peers.settings[0], validate=True, **values) for values in CANDIDATES]
    curves = [
        smoothed([{number: score for number, (_, score) in run.items()}])
        for run in peers.run("pfl", runs, processes=1).runs
    ]
    results = list(zip(CANDIDATES, curves, strict=True))
    target = max(curve[ROUNDS] for values, curve in results if "server" not in values)
    print_head("pfl's server", "Clients' `lr`", "Final accuracy", f"Rounds to {target:.1%}")
    for values, curve in results:
        rounds = rounds_to(target, curve) or f"Over {ROUNDS}"
        print_row(describe(values), values["lr"], f"{curve[ROUNDS]:.1%}", rounds)


def main():
    parser = peer_arguments(__doc__)
    parser.add_argument("--fedavg-lr", type=float, default=FEDAVG_LR)
    parser.add_argument("--auto-lr", type=float, default=FEDAVG_LR)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--fedavg-on", nargs=1, choices=("BlazeFL", "pfl"), help="default: both")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    if not arguments.pfl:
        parser.error("--pfl is needed, since BlazeFL has no server optimiser")
    as_in_a_plain_shell()
    with tempfile.TemporaryDirectory() as folder:
        config = CONFIG | {"data-dir": arguments.data_dir, "seeds": list(range(arguments.seeds))}
        (tune if arguments.tune else compare)(config, Path(folder), arguments)


if __name__ == "__main__":
    main()
