"""The table of figures. It is kept on disk, since many processes add to it in turn, and any may be killed."""

import json
from pathlib import Path
from typing import Any, NamedTuple


class Figure(NamedTuple):
    name: str
    value: float | str
    format: str = "{}"
    floor: float | None = None  # this and the goal hold for an H100-class GPU, at Llama-8B shape in bfloat16
    goal: float | None = None
    passed: bool | None = None  # for a check of correctness
    is_timed: bool = True  # of a number; text never is


class Results:
    """One part's rows, among those of the others."""

    def __init__(self, folder: Path, part: int) -> None:
        self._folder = folder
        self._part = str(part)

    def clear(self) -> None:
        self._write(self._read() | {self._part: {"machine": None, "figures": []}})

    def describe(self, machine: dict[str, Any]) -> None:
        parts = self._read()
        parts[self._part]["machine"] = machine
        self._write(parts)

    def add(self, figure: Figure) -> None:
        parts = self._read()
        part = parts[self._part]
        part["figures"].append(_row(figure, part["machine"] or {}))
        self._write(parts)

    @property
    def passed(self) -> bool:
        return all(row["Verdict"] != "FAILED" for row in self._read()[self._part]["figures"])

    def _read(self) -> dict[str, Any]:
        path = self._folder / "results.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def _write(self, parts: dict[str, Any]) -> None:
        table = "\n".join(_section(number, part) for number, part in sorted(parts.items()))
        for name, text in (("results.json", json.dumps(parts, indent=1)), ("results.md", table)):
            partial = self._folder / f"{name}.partial"
            partial.write_text(text)
            partial.replace(self._folder / name)


def _row(figure: Figure, machine: dict[str, Any]) -> dict[str, str]:
    limits = ["" if limit is None else figure.format.format(limit) for limit in (figure.floor, figure.goal)]
    value = figure.format.format(figure.value)
    verdict = {True: "passed", False: "FAILED", None: ""}[figure.passed]
    if figure.is_timed and not isinstance(figure.value, str) and machine.get("device", "").startswith("Simulated"):
        value = "not measured"
    elif figure.floor and figure.goal and (machine["shape"], machine["dtype"]) == ("8B", "bfloat16"):
        # How far it has come from the floor towards the goal, whichever way that is.
        progress = (figure.value - figure.floor) / (figure.goal - figure.floor)
        verdict = "meets the goal" if progress >= 1 else "meets the floor" if progress >= 0 else "MISSES THE FLOOR"
    return {"Check": figure.name, "Result": value, "Floor": limits[0], "Goal": limits[1], "Verdict": verdict}


def _section(number: str, part: dict[str, Any]) -> str:
    lines = [f"## Part {number}", ""]
    if machine := part["machine"]:
        lines += [
            "{device}, {dtype}, torch {torch}, transformers {transformers}, --shape {shape}.".format(**machine),
            "",
        ]
    lines += ["| Check | Result | Floor | Goal | Verdict |", "|---|---|---|---|---|"]
    lines += ["| " + " | ".join(cell.replace("|", "\\|") for cell in row.values()) + " |" for row in part["figures"]]
    return "\n".join(lines) + "\n"
