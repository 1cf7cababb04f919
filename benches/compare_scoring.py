"""Compares `charrnn eval --per-line` with KenLM's character 6-gram and fastText's classifier.

    python3 benches/compare_scoring.py --lines names.txt --table languages.tsv

`--lines` has one item on each line. `--table` has `label<TAB>text` rows and no header. A tenth of
the distinct rows is the test set. Every program runs on one thread, and time is CPU seconds,
including the start of the process. KenLM's `lmplz`, `build_binary` and `query`, and `fasttext`,
are taken from PATH; a program that is missing is skipped.
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

CPU_OPTIONS = ["--backend", "cpu", "--threads", "1", "--quiet"]
KENLM_ORDER = 6
# Subword features matter on short texts, and are not fastText's default.
FASTTEXT_OPTIONS = ["-minn", "1", "-maxn", "5", "-dim", "32", "-epoch", "25", "-lr", "0.5"]
# The test set is repeated up to this length for timing, so that start-up is a small share.
MIN_TIMED_CHARS = 2_000_000


def run_timed(command: list[str], stdin_path: str = os.devnull) -> tuple[str, float]:
    """Runs `command`, and returns its standard output and its CPU seconds."""
    start = os.times()
    with Path(stdin_path).open("rb") as stdin:
        result = subprocess.run(command, stdin=stdin, capture_output=True, text=True, check=False)
    end = os.times()
    if result.returncode != 0:
        raise SystemExit(f"{command[0]} failed: {result.stderr}")
    user_seconds = end.children_user - start.children_user
    return result.stdout, user_seconds + end.children_system - start.children_system


def split_rows(path: Path) -> tuple[list[str], list[str]]:
    """Returns the file's distinct lines as a training set and a test set."""
    lines = (line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n"))
    rows = sorted({line for line in lines if line}, key=lambda row: zlib.crc32(row.encode()))
    return rows[len(rows) // 10 :], rows[: len(rows) // 10]


def write_lines(name: str, lines: list[str]) -> str:
    """Writes `lines` to the file `name`, and returns that name."""
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name


def count_chars(lines: list[str]) -> int:
    """Returns the number of characters, with one for the end of each line."""
    return sum(len(line) + 1 for line in lines)


def repeat_for_timing(lines: list[str]) -> list[str]:
    """Repeats `lines` until they have `MIN_TIMED_CHARS` characters."""
    return lines * math.ceil(MIN_TIMED_CHARS / count_chars(lines))


def print_result(program: str, quality: str, train_seconds: float, chars_per_second: float) -> None:
    """Prints one row of a Markdown table."""
    print(f"| {program} | {quality} | {train_seconds:.1f} | {chars_per_second / 1e6:.2f} |")


def print_header(quality: str) -> None:
    """Prints the header of a Markdown table whose second column is `quality`."""
    print(f"\n| program | {quality} | training, CPU s | million characters per CPU s |")
    print("|---|---|---|---|")


def to_kenlm_tokens(lines: list[str]) -> list[str]:
    """Makes each character a word."""
    return [" ".join("<space>" if char.isspace() else char for char in line) for line in lines]


def compare_language_models(charrnn: str, train: list[str], test: list[str]) -> None:
    """Prints each program's loss on `test`, in nats per character, and its speed."""
    timed = repeat_for_timing(test)
    print_header("loss")
    options = [write_lines("train.txt", train), "--lines", "--seed", "1", "--force"]
    _, train_seconds = run_timed([charrnn, "train", *options, *CPU_OPTIONS])
    evaluate = [charrnn, "eval", "--per-line", *CPU_OPTIONS]
    output, _ = run_timed([*evaluate, write_lines("test.txt", test), "--json"])
    _, seconds = run_timed([*evaluate, write_lines("timed.txt", timed)])
    loss = json.loads(output)["loss"]
    print_result("charrnn", f"{loss:.3f}", train_seconds, count_chars(timed) / seconds)
    if not shutil.which("lmplz"):
        return

    estimate = ["lmplz", "-o", str(KENLM_ORDER), "-S", "200M", "--discount_fallback"]
    train_path = write_lines("train.tokens", to_kenlm_tokens(train))
    _, train_seconds = run_timed([*estimate, "--arpa", "model.arpa"], train_path)
    run_timed(["build_binary", "model.arpa", "model.kenlm"])
    query = ["query", "-v", "sentence", "model.kenlm"]
    output, _ = run_timed(query, write_lines("test.tokens", to_kenlm_tokens(test)))
    _, seconds = run_timed(query, write_lines("timed.tokens", to_kenlm_tokens(timed)))
    log10_prob = sum(float(total) for total in re.findall(r"Total: (\S+)", output))
    loss = -log10_prob * math.log(10) / count_chars(test)
    print_result("KenLM", f"{loss:.3f}", train_seconds, count_chars(timed) / seconds)


def compare_classifiers(charrnn: str, train: list[str], test: list[str]) -> None:
    """Prints each program's accuracy on `test`, and its speed."""
    labels = [row.split("\t")[0] for row in test]
    timed = repeat_for_timing([row.split("\t")[1] for row in test])
    timed_path = write_lines("timed.txt", timed)
    print_header("accuracy")
    columns = ["--column", "2", "--label", "1", *CPU_OPTIONS]
    options = [write_lines("train.tsv", train), "--seed", "1", "--force", *columns]
    _, train_seconds = run_timed([charrnn, "train", *options])
    evaluate = [charrnn, "eval", "--per-line"]
    output, _ = run_timed([*evaluate, write_lines("test.tsv", test), "--json", *columns])
    _, seconds = run_timed([*evaluate, timed_path, *CPU_OPTIONS])
    accuracy = json.loads(output)["accuracy"]
    print_result("charrnn", f"{accuracy:.2%}", train_seconds, count_chars(timed) / seconds)
    if not shutil.which("fasttext"):
        return

    train_path = write_lines("train.fasttext", [f"__label__{row}" for row in train])
    options = ["-input", train_path, "-output", "model", "-thread", "1", *FASTTEXT_OPTIONS]
    _, train_seconds = run_timed(["fasttext", "supervised", *options])
    predict = ["fasttext", "predict", "model.bin"]
    output, _ = run_timed([*predict, write_lines("test.txt", [row.split("\t")[1] for row in test])])
    _, seconds = run_timed([*predict, timed_path])
    predictions = [line.removeprefix("__label__") for line in output.splitlines()]
    accuracy = sum(a == b for a, b in zip(predictions, labels, strict=True)) / len(labels)
    print_result("fastText", f"{accuracy:.2%}", train_seconds, count_chars(timed) / seconds)


def main() -> None:
    """Runs the comparisons for which an input is given."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--charrnn", type=Path, default=Path("target/release/charrnn"))
    parser.add_argument("--lines", type=Path, help="a list, to compare with KenLM")
    parser.add_argument("--table", type=Path, help="a labelled table, to compare with fastText")
    arguments = parser.parse_args()
    charrnn = str(arguments.charrnn.resolve())
    lines = split_rows(arguments.lines) if arguments.lines else None
    table = split_rows(arguments.table) if arguments.table else None
    with tempfile.TemporaryDirectory() as directory:
        original_directory = Path.cwd()
        os.chdir(directory)
        try:
            if lines:
                compare_language_models(charrnn, *lines)
            if table:
                compare_classifiers(charrnn, *table)
        finally:
            os.chdir(original_directory)


if __name__ == "__main__":
    main()
