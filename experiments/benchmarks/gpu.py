"""Run the CUDA tests and the GPU benchmarks, with no download, and print tables for the docs.

    python experiments/benchmarks/gpu.py [PART ...] [--small] [--profile]

Each part is a process with a time limit. The exit status is 1 if a part or a test fails, a test is
skipped, a peer is missing or two results differ. A missed target is a finding, not a failure.
Needs the `dev` and `benchmarks` extras.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from gpu_part import ROOT
from gpu_results import Findings, figure_table, markdown, pairs, verdict

SHARES = {
    "tests": 7,
    "patching": 3,
    "sae": 1,
    "sparsify": 2,
    "saelens": 1,
    "transformer-lens": 3,
}
"""The parts in their order, each with its share of the time that is left when it starts."""
LIBRARIES = ["credmech", "transformers", "transformer-lens", "sae-lens", "eai-sparsify", "triton"]


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    deadline = time.monotonic() + 60 * args.minutes
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not args.small:
        sys.exit(f"torch {torch.__version__} can use no CUDA GPU here. --small runs on the CPU.")
    args.out.mkdir(parents=True, exist_ok=True)
    heading = machine(device) + " Small sizes: these times mean nothing." * args.small
    print(heading, file=sys.stderr, flush=True)

    parts = [part for part in SHARES if part in args.parts or not args.parts]
    options = [device, *["--small"] * args.small, *["--profile"] * args.profile]
    figures, rows, all_passed = [], [], True
    for number, part in enumerate(parts):
        start = time.monotonic()
        limit = max(deadline - start, 0) * SHARES[part] / sum(map(SHARES.get, parts[number:]))
        print(f"{part}: up to {limit:.0f} s", end="; ", file=sys.stderr, flush=True)
        findings = run(part, args.out.resolve(), options, limit)
        faults = [*findings.faults, *(figure.fault for figure in findings.figures if figure.fault)]
        outcome = "; ".join(filter(None, [findings.summary, *dict.fromkeys(faults)]))
        outcome = f"**failed**: {outcome}" if faults else outcome or "done"
        print(outcome, file=sys.stderr, flush=True)
        rows.append([part, f"{time.monotonic() - start:.0f}", outcome])
        figures += findings.figures
        all_passed &= not faults
        tables = [markdown(["Part", "Seconds", "Outcome"], rows)]
        report = "\n\n".join([heading, *tables, *[figure_table(figures)] * bool(figures)])
        (args.out / "gpu.md").write_text(report + "\n", encoding="utf-8")
    print(f"Logs and these tables are in {args.out}.\n", file=sys.stderr, flush=True)
    print(report)
    return 0 if all_passed and all(verdict(*pair)[1] for pair in pairs(figures)) else 1


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(SHARES)}; all by default")
    add("--small", action="store_true", help="tiny sizes, on the CPU if there is no GPU")
    add("--profile", action="store_true", help="write credmech's syncs and slowest operations")
    add("--minutes", type=float, default=9.0, help="for all parts together; 9 by default")
    add("--out", type=Path, default=Path("runs/gpu"), help="runs/gpu by default")
    args = parser.parse_args(argv)
    if unknown := [part for part in args.parts if part not in SHARES]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(SHARES)}")
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")
    return args


def run(part: str, out: Path, options: list[str], limit: float) -> Findings:
    """Run a part in a process of its own, and keep what it found however it ends."""
    for suffix in (".json", ".profile.txt"):
        (out / f"{part}{suffix}").unlink(missing_ok=True)
    command = [sys.executable, "-u", Path(__file__).with_name("gpu_part.py"), part, out, *options]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    with (out / f"{part}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env, process_group=0)
    try:
        status = process.wait(limit)
        fault = f"its process ended with status {status}" if status else None
    except subprocess.TimeoutExpired:
        fault = f"stopped at its limit of {limit:.0f} s"
    finally:
        stop(process)
    findings = Findings.load(out / f"{part}.json")
    findings.faults += filter(None, [fault])
    return findings


def stop(process: subprocess.Popen) -> None:
    """End a part and any workers of its own, so that the next has the whole card."""
    for signum in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signum)
            process.wait(5)


def machine(device: str) -> str:
    where = "The CPU, with no GPU"
    if device == "cuda":
        card = torch.cuda.get_device_properties()
        where = f"{card.name} ({card.total_memory / 2**30:.0f} GiB), driver {driver()}"
        where += f", CUDA {torch.version.cuda}"
    libraries = ", ".join(f"{name} {installed(name)}" for name in LIBRARIES)
    return f"{where}; torch {torch.__version__}, {libraries}."


def driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=10).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"


def installed(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "not installed"


if __name__ == "__main__":
    sys.exit(main())
