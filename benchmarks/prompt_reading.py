"""Measures the CPU time and peak memory of reading prompts, as files grow.

    python benchmarks/prompt_reading.py [--rows 100000 1000000]

Each figure covers a fresh process, including its start-up. CPU time, unlike wall time, changes little under other load.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMAND = [sys.executable, "-m", "draftsmith"]
SELECT = """
import sys
from draftsmith.prompts import PromptSource, select_prompts
assert len(select_prompts([PromptSource(path=sys.argv[1])], None, 0)) == int(sys.argv[2])
"""


def write_rows(path: Path, count: int) -> None:
    rows = (
        {
            "prompt": f'Ticket {number}: the café\'s printer says "tray empty", yet it is full. What now?',
            "response": "Take the paper out, fan it and put it back.\nIf that fails, clean the sensor.",
        }
        for number in range(count)
    )
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "response"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            file.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(rows))
            file.write("]")


def measure(*command: object) -> str:
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return f"{usage.ru_utime + usage.ru_stime:.2f} s, {megabytes:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    counts = parser.parse_args().rows
    print("| File | Rows | `draftsmith prompts` | Selecting every row |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, suffix in {"JSON Lines": "jsonl", "CSV": "csv", "JSON array": "json"}.items():
            for count in [10, *counts] if suffix == "jsonl" else counts:
                path = Path(folder, f"prompts.{suffix}")
                write_rows(path, count)
                printing = measure(*COMMAND, "prompts", path)
                selecting = measure(sys.executable, "-c", SELECT, path, count)
                print(f"| {name} | {count:,} | {printing} | {selecting} |", flush=True)
    print(f"\n`draftsmith --help`: {measure(*COMMAND, '--help')}")


if __name__ == "__main__":
    main()
