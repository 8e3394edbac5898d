"""Write a report of results that a test has made, and share it."""

import zipfile

from numdrift.cli import main
from numdrift.report import pages


def reported(folder, *results, problems=()):
    for result in results:
        result.save(folder)
    pages.write_report(folder, list(results), list(problems))
    return folder


def shared(folder, *flags):
    """The zip's text files by name."""
    assert main(["share", str(folder), "--out", str(folder / "out.zip"), *flags]) == 0
    with zipfile.ZipFile(folder / "out.zip") as archive:
        return {name: archive.read(name).decode(errors="replace") for name in archive.namelist()}
