"""One part of gpu.py, which starts this file as a process and reads what it saves."""

import argparse
import faulthandler
import gc
import os
import signal
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpu_results import OURS, Case, Findings

ROOT = Path(__file__).resolve().parents[2]
TEST_WORKERS = 4


def run(part: str, out: Path, device: str, small: bool, profiled: bool) -> None:
    path = out / f"{part}.json"
    try:
        if part == "tests":
            run_tests(path)
        else:
            measure(cases_of(part)(device, small), path, profiled)
    except Exception as error:
        findings = Findings.load(path)
        findings.faults.append(explained(error))
        findings.save(path)


def cases_of(part: str) -> Callable[[str, bool], list[Case]]:
    """A part imports only what it needs, so that a missing package costs no other part."""
    if part in ("patching", "transformer-lens"):
        import gpu_patching

        return gpu_patching.credmech if part == "patching" else gpu_patching.transformer_lens
    import gpu_sae

    return {"sae": gpu_sae.credmech, "sparsify": gpu_sae.sparsify, "saelens": gpu_sae.saelens}[part]


def measure(cases: list[Case], path: Path, profiled: bool) -> None:
    findings = Findings([figure for figure, _ in cases])
    findings.save(path)
    for figure, fill in cases:
        try:
            fill(figure)
        except Exception as error:
            figure.fault = explained(error)
        findings.save(path)
        print(figure.work, figure.tool, figure.seconds, figure.fault or "", sep=": ", flush=True)
        gc.collect()
    # Last, and on copies of the figures: a process stays slower once the profiler has run in it.
    for figure, fill in cases:
        if profiled and figure.tool == OURS and figure.seconds:
            from timing import profile

            text = profile(fill(replace(figure)))
            with path.with_suffix(".profile.txt").open("a", encoding="utf-8") as file:
                file.write(f"# {figure.work}\n{text}\n")


def explained(error: Exception) -> str:
    """One line for the table. The traceback goes to the log."""
    traceback.print_exception(error)
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    if "out of memory" in str(error):
        return "out of memory"
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:120]


def run_tests(path: Path) -> None:
    import pytest

    tally = Tally(path)
    options = ["-m", "cuda", "-v", "-ra", "--tb=short", "--durations=10"]
    if find_spec("xdist") and (os.cpu_count() or 1) >= 2 * TEST_WORKERS:
        options += ["-n", str(TEST_WORKERS)]
    status = pytest.main([str(ROOT / "tests" / "test_cuda.py"), *options], plugins=[tally])
    if status and not tally.findings.faults:
        tally.findings.faults.append(f"pytest ended with {pytest.ExitCode(status).name}")
        tally.findings.save(path)


class Tally:
    """A pytest plugin that saves each outcome as it comes. A skipped test is a fault."""

    def __init__(self, path: Path) -> None:
        self.path, self.findings = path, Findings()
        self.outcomes: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: Any) -> None:
        name = report.nodeid.partition("::")[2]
        if report.when == "call" or not report.passed:
            self.outcomes[name] = report.outcome
        if report.failed:
            # Now, since pytest's own account comes only at an end that may not be reached.
            print(f"\n{name}\n{report.longreprtext}", flush=True)
        if not report.passed:
            fault = f"{name} failed" if report.failed else report.longrepr[2]
            self.findings.faults = list(dict.fromkeys([*self.findings.faults, fault]))
        counts = Counter(self.outcomes.values())
        self.findings.summary = ", ".join(f"{count} {kind}" for kind, count in counts.items())
        self.findings.save(self.path)


if __name__ == "__main__":
    # At the time limit, the log gets the line that the part had reached.
    faulthandler.register(signal.SIGTERM, chain=True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part")
    parser.add_argument("out", type=Path)
    parser.add_argument("device")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    run(args.part, args.out, args.device, args.small, args.profile)
