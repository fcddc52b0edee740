"""One file with each case's result and logs, and the figures."""

from collections import Counter
from dataclasses import dataclass


@dataclass
class Case:
    result: str = "running"
    seconds: float = 0.0
    errors: str = ""
    logs: str = ""


class Report:
    def __init__(self):
        self.path, self.subject = None, ""
        self.cases, self.figures, self.left_out = {}, [], []

    def add(self, phase):
        """Takes pytest's report of a setup, call or teardown. A killed run keeps what it has."""
        case = self.cases.setdefault(phase.nodeid.split("::")[-1], Case())
        case.seconds += phase.duration
        case.logs = phase.capstdout + phase.capstderr
        if not phase.passed:
            case.result, case.errors = "FAILED", f"{case.errors}{phase.longreprtext}\n"
        elif phase.when == "teardown" and not case.errors:
            case.result = "passed"
        self.write()

    def write(self):
        counts = Counter(case.result for case in self.cases.values())
        lines = ["# kvferry's GPU suite", "", self.subject]
        lines += [", ".join(f"{count} {result}" for result, count in counts.items()), ""]
        lines += ["## Figures", "", *(f"- {figure}" for figure in self.figures), ""]
        lines += ["## Cases", "", "| Case | Result | Seconds |", "|---|---|---|"]
        lines += [f"| `{n}` | {c.result} | {c.seconds:.1f} |" for n, c in self.cases.items()]
        lines += ["", "## Not run", "", *(f"- {why}" for why in self.left_out), "", "## Logs"]
        for name, case in sorted(self.cases.items(), key=lambda named: not named[1].errors):
            lines += [
                "",
                f"### `{name}`: {case.result}",
                "",
                "````",
                case.errors + case.logs,
                "````",
            ]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("\n".join(lines) + "\n")
