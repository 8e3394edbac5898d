"""How a notebook starts: `lab, report, inputs = start("triage", globals())`."""

from numdrift.notebook.starting import start, start_case

__all__ = ["start", "start_case"]
