#!/usr/bin/env python3
"""Tests a prebuilt charrnn on an NVIDIA card in the ways that `charrnn check --report` cannot.

sanitize  runs the CUDA kernels under compute-sanitizer, which must be on the PATH
memory    trains while another process holds most, and then all, of the card
speed     times both GPU backends beside PyTorch, which must be installed

It prints Markdown, one row as soon as it is known, and exits 1 if any row failed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

Result = tuple[str, bool]
Check = Callable[[], Result]

SANITIZED_CASES = (
    "odd-sizes many-rows dropout accumulation muon sampling width-300 "
    "ngrams ngram-sampling ngram-update"
).split()
NO_CLUSTERS = {"CHARRNN_CLUSTERS": "none"}
TIMEOUT_SECONDS = 180
# What charrnn finds free on the nearly full card, after its own context.
NEARLY_FULL_BYTES = 1 << 30
# Allocates all of the card but argv[1] bytes, prints what is free, and waits for stdin to close.
HOLDER_SOURCE = """
import ctypes, sys
driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
context, address = ctypes.c_void_p(), ctypes.c_uint64()
free, total = ctypes.c_size_t(), ctypes.c_size_t()
driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
driver.cuCtxSetCurrent(context)
for size in (1 << 30, 1 << 25, 1 << 21):
    while (
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
        and free.value - size >= int(sys.argv[1])
        and driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
    ):
        pass
print(free.value, flush=True)
sys.stdin.read()
"""


def run_command(
    *command: str, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    environment = os.environ | (env or {})
    return subprocess.run(
        command,
        env=environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        check=False,
    )


def run_sanitizer(binary: str, tool: str, env: dict[str, str]) -> Result:
    if tool == "racecheck":  # It reports hazards inside cuBLASLt's own kernels.
        env = env | {"CHARRNN_CUBLASLT": "none"}
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    cases = [f"--case={case}" for case in SANITIZED_CASES]
    process = run_command(*sanitizer, binary, "check", "--backend=cuda", *cases, env=env)
    findings = [line for line in process.stdout.splitlines() if line.startswith("=====")]
    if process.returncode != 0:
        print(*findings, process.stderr, sep="\n", file=sys.stderr)
    return findings[-1].strip("= "), process.returncode == 0


@contextmanager
def hold_card(free_bytes: int) -> Iterator[tuple[int, int]]:
    """Fills the card from another process. Yields its pid and the bytes that it left free."""
    command = [sys.executable, "-c", HOLDER_SOURCE, str(free_bytes)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as holder:
        assert holder.stdout
        yield holder.pid, int(holder.stdout.readline())


def run_training(binary: str, *options: str) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as directory:
        output = os.path.join(directory, "model.safetensors")
        return run_command(binary, "train", "--json", "--output", output, *options)


def measure_context_bytes(binary: str) -> int:
    """Returns the memory that charrnn's CUDA context takes, which varies by card and driver."""
    with hold_card(sys.maxsize) as (_, free_before):
        devices = json.loads(run_command(binary, "devices", "--backend=cuda", "--json").stdout)
    return max(0, free_before - int(devices[0]["free_bytes"]))


def check_nearly_full_card(binary: str) -> Result:
    options = "--backend=cuda --layers=2 --hidden=1024 --seq-len=512 --batch-size=256 --steps=30"
    with hold_card(measure_context_bytes(binary) + NEARLY_FULL_BYTES) as (_, free_bytes):
        summary = json.loads(run_training(binary, *options.split()).stdout)
    micro_batch_size, batch_size = summary["slice_size"], summary["batch_size"]
    text = f"{free_bytes >> 20} MiB free: batch {batch_size} in micro-batches of {micro_batch_size}"
    return text, micro_batch_size < batch_size


def check_full_card(binary: str) -> Result:
    """The job is long enough for `auto` to try the GPU, so it must explain why it cannot."""
    with hold_card(0) as (pid, free_bytes):
        process = run_training(binary, "--preset=best", "--dry-run")
    backend = json.loads(process.stdout)["backend"]
    tried_cuda, names_holder = "cuda device" in process.stderr, f"pid {pid}" in process.stderr
    text = f"{free_bytes >> 20} MiB free: ran on {backend}, {tried_cuda=}, {names_holder=}"
    return text, backend == "cpu" and tried_cuda and names_holder


def list_speed_checks(binary: str) -> Iterator[tuple[str, Check]]:
    import compare  # Only this part needs PyTorch.

    def compare_speed(case: compare.Case) -> Result:
        _, rate, peer_rate, setup, ratio, target = compare.row(binary, "cuda", case, 3, 0.15)
        text = (
            f"{rate} characters a second; PyTorch {peer_rate} ({setup}); {ratio}, target {target}"
        )
        if case.backend is None:
            os.environ.update(NO_CLUSTERS)
            try:
                text += f"; without clusters {compare.ours(binary, 'cuda', case, 0.15):,.0f}"
            finally:
                del os.environ["CHARRNN_CLUSTERS"]
        return text, True

    for case in compare.CASES["cuda"]:
        yield str(case), partial(compare_speed, case)


def report_check(name: str, check: Check) -> bool:
    """Prints the check's row. An exception fails that row alone."""
    try:
        text, passed = check()
    except (OSError, ValueError, LookupError, RuntimeError, subprocess.SubprocessError) as error:
        text, passed = repr(error)[:200], False
    # One write per row, since several threads report.
    print(f"| {name} | {text} | {'ok' if passed else 'FAILED'} |\n", end="", flush=True)
    return passed


def main() -> None:
    parts = ["sanitize", "memory", "speed"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()

    print("| check | result | status |\n|---|---|---|", flush=True)
    results: list[bool] = []
    if "sanitize" in args.only:
        checks = {
            tool + suffix: partial(run_sanitizer, args.binary, tool, env)
            for tool in ("memcheck", "racecheck")
            for suffix, env in (("", {}), (", no clusters", NO_CLUSTERS))
        }
        with ThreadPoolExecutor() as pool:  # These are not timed, so they share the card.
            results += pool.map(report_check, checks, checks.values())
    if "memory" in args.only:
        results.append(
            report_check("nearly full card", partial(check_nearly_full_card, args.binary))
        )
        results.append(report_check("full card", partial(check_full_card, args.binary)))
    if "speed" in args.only:
        results += [report_check(name, check) for name, check in list_speed_checks(args.binary)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
