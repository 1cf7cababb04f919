#!/usr/bin/env python3
"""Times one stream in charrnn and in ONNX Runtime with int8 weights, in turns.

It needs pip's `onnx` and `onnxruntime`. ONNX Runtime gets charrnn's own export, quantised, on the
number of threads that suits it best, and is not charged for the draw.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_dynamic

SHAPES = [(2, 128), (2, 256), (3, 512), (1, 350)]
TEXT = Path(__file__).resolve().parent.parent / "models" / "shakespeare.txt"
# Enough steps to beat the baseline, so that there is a model to export.
TRAINING = ["--ngrams=0", "--steps=30", "--batch-size=16", "--val-fraction=0.002"]


def charrnn(binary: str, *arguments: str | Path) -> bytes:
    command = [binary, *arguments, "--quiet"]
    return subprocess.run(command, check=True, capture_output=True).stdout


def quantised(binary: str, shape: list[str], folder: Path) -> Path:
    charrnn(binary, "train", TEXT, *shape, *TRAINING, "--output", folder / "model")
    charrnn(binary, "export", "--model", folder / "model", "--output", folder / "f32.onnx")
    quantize_dynamic(folder / "f32.onnx", folder / "int8.onnx", weight_type=QuantType.QInt8)
    return folder / "int8.onnx"


def theirs(model: Path, threads: int, seconds: float) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    state_size = int(session.get_modelmeta().custom_metadata_map["state_size"])
    inputs = {"tokens": np.zeros((1, 1), np.int64), "state": np.zeros((1, state_size), np.float32)}
    chars = 0
    began = time.perf_counter()
    while time.perf_counter() - began < seconds:
        _, inputs["state"] = session.run(["logits", "next_state"], inputs)
        chars += 1
    return chars / (time.perf_counter() - began)


def ours(binary: str, shape: list[str], seconds: float) -> float:
    rows = charrnn(binary, "bench", *shape, "--count=1", f"--time={seconds}", "--json")
    return json.loads(rows)[0]["chars_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="those to try")
    args = parser.parse_args()

    print("| characters a second | charrnn | ONNX Runtime | ratio |\n|---|---|---|---|")
    for layers, hidden in SHAPES:
        shape = [f"--layers={layers}", f"--hidden={hidden}", "--embed=128", "--backend=cpu"]
        own = []
        peer = []
        with tempfile.TemporaryDirectory() as folder:
            model = quantised(args.binary, shape, Path(folder))
            for _ in range(args.rounds):
                own.append(ours(args.binary, shape, args.seconds))
                peer.append(max(theirs(model, threads, args.seconds) for threads in args.threads))
        rate = statistics.median(own)
        peer_rate = statistics.median(peer)
        ratio = rate / peer_rate
        print(f"| LSTM {layers}×{hidden} | {rate:,.0f} | {peer_rate:,.0f} | {ratio:.2f}× |")


if __name__ == "__main__":
    main()
