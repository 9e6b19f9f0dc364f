"""Whether growth pays on CIFAR-10: each grown run beside two controls that get the same time."""

from dataclasses import dataclass
from functools import partial

from benchmarks.convnets import DEEP, MUON, STEPS_PER_EPOCH, WIDE, Settings, convnet, mean_score, outcome, train
from benchmarks.harness import Bench, Result, print_table
from runner.config.overrides import quote_literal

FULL_SHARE = 0.6  # of the steps, in the default schedule


@dataclass(frozen=True)
class Case:
    full: Settings
    small: Settings  # the first stage, as a model of its own
    growth: str
    small_step: float  # its time, as a share of a full step's on a CPU. The table shows how equal the runs came out
    dense_epochs: float

    def contenders(self) -> dict[str, Settings]:
        def lasting(step: float) -> str:
            return f"steps={round(self.dense_epochs * STEPS_PER_EPOCH / step)}"

        mean_step = FULL_SHARE + (1 - FULL_SHARE) * self.small_step
        return {
            "grown": (*self.full, f"sparse={self.growth}", lasting(mean_step)),
            "dense": (*self.full, lasting(1)),
            "small": (*self.small, lasting(self.small_step)),
        }


_wide, _deep = partial(Case, WIDE, convnet(32, 2), "width", 0.39), partial(Case, DEEP, convnet(32, 4), "depth", 0.58)


def growth_short(bench: Bench) -> None:
    """The default growth in width and in depth, for the time of 3 dense epochs."""
    _compare(bench, "growth_short", {"wide": _wide(3), "deep": _deep(3)})


def growth_long(bench: Bench) -> None:
    """The same for the time of 10, in which the narrow model levels off."""
    _compare(bench, "growth_long", {"wide": _wide(10), "deep": _deep(10)})


def growth_elsewhere(bench: Bench) -> None:
    """The same on sizes that had no part in choosing the default."""
    cases = {
        "96 channels, 1 block": Case(convnet(96, 1), convnet(48, 1), "width", 0.39, 3),
        "48 channels, 4 blocks": Case(convnet(48, 4), convnet(48, 2), "depth", 0.62, 3),
    }
    _compare(bench, "growth_elsewhere", cases)


def from_trained(bench: Bench) -> None:
    """The wide convnet grown from a trained one of half its width, against the same time from scratch."""

    def small(seed: int) -> Result:
        return train(bench, *MUON, *convnet(32, 2), "epochs=8")(seed=seed, keep=bench.out.absolute() / f"small_{seed}")

    def grown(seed: int) -> Result:
        weights = f"weights={quote_literal(str(bench.out.absolute() / f'small_{seed}'))}"
        return train(bench, *MUON, *WIDE, "epochs=3", "sparse=width", weights)(seed=seed)

    contenders = {"the small model, 8 epochs": small, "grown from it, 3 epochs": grown} | {
        f"from scratch, {epochs} epochs": train(bench, *MUON, *WIDE, f"epochs={epochs}") for epochs in (3, 6)
    }
    rows = [[label, *outcome(runs)] for label, runs in bench.alternate("from_trained", contenders).items()]
    print_table("Growth from trained weights", ["Run", "Test top-1", "By seed", "Seconds", "TFLOP"], rows)


def _compare(bench: Bench, name: str, cases: dict[str, Case]) -> None:
    rows = []
    for index, (label, case) in enumerate(cases.items()):
        contenders = {role: train(bench, *MUON, *settings) for role, settings in case.contenders().items()}
        results = bench.alternate(f"{name}_{index}", contenders)
        lead = mean_score(results["grown"]) - max(mean_score(results["dense"]), mean_score(results["small"]))
        rows += [[label, role, *outcome(runs), f"{lead:+.2f}" * (role == "grown")] for role, runs in results.items()]
    print_table(name, ["Model", "Run", "Test top-1", "By seed", "Seconds", "TFLOP", "Against the better control"], rows)
