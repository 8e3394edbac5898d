import subprocess
import sys
from pathlib import Path

from numdrift import read_texts

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures" / "format1"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BUNDLED = read_texts(ROOT / "data" / "texts.jsonl")
SHORT = [text for text in BUNDLED if len(text) < 90][:12]


def numdrift_run(*arguments, cwd=ROOT):
    command = [sys.executable, "-m", "numdrift", "run", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)


def by_subject(findings):
    return {finding.subject: finding for finding in findings}
