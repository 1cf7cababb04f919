#!/usr/bin/env python3
"""Times charrnn and PyTorch's fastest set-up in turns, and prints a Markdown table."""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass

import torch_peer

# That of tinyshakespeare.
USUAL_VOCAB = 65
EMBED = 128


@dataclass(frozen=True)
class Case:
    """Training if it has a batch, else sampling."""

    layers: int
    hidden: int
    target: float  # The least ratio of charrnn's speed to PyTorch's that the project aims at.
    batch: tuple[int, int] | None = None  # Rows and steps.
    count: int = 1
    cell: str = "lstm"
    vocab: int = USUAL_VOCAB
    backend: str | None = None
    f32: bool = False

    def __str__(self) -> str:
        model = f"{self.cell.upper()} {self.layers}×{self.hidden}"
        if self.batch:
            rows, steps = self.batch
            parts = [f"train {model}", f"batch {rows} × {steps}"]
        else:
            parts = [f"sample {model}", f"{self.count} at once"]
        if self.vocab != USUAL_VOCAB:
            parts.append(f"vocabulary {self.vocab:,}")
        if self.backend == "wgpu":
            parts.append("WGSL")
        if self.f32:
            parts.append("f32")
        return ", ".join(parts)


CASES = {
    "cpu": [
        Case(2, 128, 1.5, (50, 50)),
        Case(2, 256, 1.5, (10, 50)),
        Case(2, 256, 1.5, (64, 128)),
        Case(2, 256, 1.5, (64, 128), cell="gru"),
        Case(3, 512, 1.5, (64, 64)),
        Case(2, 256, 1.5, (32, 64), vocab=6000),
        Case(2, 256, 1.4, (64, 128), f32=True),
        Case(2, 128, 20),
        Case(2, 256, 10),
        Case(3, 512, 10),
        Case(2, 256, 5, count=64),
    ],
    "cuda": [
        Case(2, 128, 5, (50, 50)),
        Case(2, 256, 5, (10, 50)),
        Case(2, 256, 5, (64, 128)),
        Case(2, 256, 5, (64, 128), cell="gru"),
        Case(3, 512, 2.5, (128, 128)),
        Case(2, 1024, 1.25, (256, 256)),
        Case(2, 256, 12),
        Case(2, 256, 1.5, (64, 128), backend="wgpu", f32=True),
        Case(2, 128, 1, (50, 50), backend="wgpu"),
        Case(2, 256, 1, backend="wgpu"),
    ],
}


def ours(binary: str, device: str, case: Case, seconds: float) -> float:
    sizes = {"cell": case.cell, "layers": case.layers, "hidden": case.hidden, "vocab": case.vocab}
    sizes["embed"] = EMBED
    if case.batch:
        sizes["batch-size"], sizes["seq-len"] = case.batch
    else:
        sizes["count"] = case.count
    sizes |= {
        "backend": case.backend or device,
        "precision": "f32" if case.f32 else "auto",
        "time": seconds,
    }
    command = [
        binary,
        "bench",
        "--json",
        "--quiet",
        *(f"--{name}={value}" for name, value in sizes.items()),
    ]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)[0]["chars_per_second"]


def theirs(device: str, case: Case, seconds: float, only: str | None) -> dict:
    batch_size, seq_len = case.batch or (0, 0)
    sizes = {**vars(case), "embed": EMBED, "batch_size": batch_size, "seq_len": seq_len}
    precision = "f32" if case.f32 else None
    arguments = argparse.Namespace(
        **sizes, device=device, precision=precision, only=only, seconds=seconds
    )
    torch_peer.torch.backends.mkldnn.enabled = True  # The sampling set-ups switch it.
    return (torch_peer.train if case.batch else torch_peer.sample)(arguments)


def row(binary: str, device: str, case: Case, rounds: int, seconds: float) -> list[str]:
    """The case with both rates, PyTorch's best set-up, the ratio and its target."""
    survey = theirs(device, case, seconds, None)
    print(case, survey, file=sys.stderr, flush=True)
    own = []
    peer = []
    for _ in range(rounds):
        own.append(ours(binary, device, case, seconds))
        peer.append(theirs(device, case, seconds, survey["best"])["chars_per_second"])
    rate = statistics.median(own)
    peer_rate = statistics.median(peer)
    # Without its graphs PyTorch is not at its fastest, and a ratio would flatter charrnn.
    is_fair = not any("graph" in name for name in survey["failed"])
    ratio = f"{rate / peer_rate:.2f}×" if is_fair else "PyTorch's graphs failed"
    return [
        str(case),
        f"{rate:,.0f}",
        f"{peer_rate:,.0f}",
        survey["best"],
        ratio,
        f"{case.target}×",
    ]


HEADINGS = ["characters a second", "charrnn", "PyTorch", "its best set-up", "ratio", "target"]


def markdown(table: list[list[str]]) -> str:
    headings, *body = table
    rule = ["---"] * len(headings)
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, rule, *body])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--device", choices=CASES, default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="time spent on each measurement")
    args = parser.parse_args()
    cases = CASES[args.device]
    table = [row(args.binary, args.device, case, args.rounds, args.seconds) for case in cases]
    print(markdown([HEADINGS, *table]))


if __name__ == "__main__":
    main()
