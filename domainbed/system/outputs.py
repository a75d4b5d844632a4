"""One rule for every file that a command writes: we replace only what we wrote.

Each kind of output bears a mark that our own writer puts in it. A file's name, or its format, proves nothing.
"""

import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from domainbed.errors import DomainBedError

PICTURE_METADATA = {"Creator": "Drawn by domainbed"}  # for `savefig`, as PNG, PDF or SVG

# A new file of such a name would pass its folder off as a run, a sweep or a dataset, or end a run.
_RESERVED = ("results.jsonl", "run.json", "sweep.json", "dataset.json", "resume.pt", "done", "diverged")


class Kind(NamedTuple):
    name: str
    marks: tuple[bytes, ...]  # regular expressions, one of which matches from the file's first byte


MODEL = Kind("a model", (rb'(?s).{8}\{"__metadata__":\{"domainbed"',))
ONNX = Kind("an ONNX model", (rb'(?s).*?\n\tdomainbed\x12.{1,4}\{"',))
PREDICTIONS = Kind(
    "a table of predictions",
    (rb'((file|index|row|first_row|last_row|time|domain|recording|position|true_label),)+label,"?p_',),
)
SEGMENTS = Kind(
    "a table of segments", (rb"((file|domain|recording|position),)*start,end,duration,label,confidence\n",)
)
FEATURES = Kind("a file of features and logits", (rb"(?s)PK\x03\x04.{26}domainbed_format\.npy",))
ADAPTATIONS = Kind("a file of adaptations' scores", (rb'\{"format_version": \d+, "adapted"',))
REPORT = Kind("a report", (rb'(?s)<!DOCTYPE html>.*?<p class="eyebrow">Sweep report ',))
MODEL_REPORT = Kind("a model's report", (rb'(?s)<!DOCTYPE html>.*?<p class="quiet">Made with <code>',))
TABLES = Kind(
    "a file of result tables",
    (
        rb"Total records: ",
        rb"% Needs \\usepackage\{booktabs",
        rb"(.*\n){4}\\section\{Full DomainBed results",
        rb"selection,dataset,|table,selection,",
        rb'\{\s+"format_version": \d+,\s+"total_records"',
    ),
)
PICTURE = Kind(
    "a picture",
    (
        rb"(?s).*?Drawn by domainbed",
        # Those of version 0.1: a plot of segments by its width and resolution, a figure by its want of a date.
        rb"(?s)\x89PNG.{12}\x00\x00\x06\x18.{1,99}Matplotlib.{1,99}pHYs\x00\x00\x13\xfe",
        rb"(?s)%PDF.*?/Producer \(Matplotlib pdf backend [^)]+\)\s+>>",
        rb'<\?xml[^>]+>\s+<!DOCTYPE svg[^>]+>\s+<svg [^>]+>\s+<defs>\s+<style type="text/css">\*\{stroke-linejoin',
    ),
)


def may_write(path: Path, kind: Kind) -> bool:
    """Whether nothing is there, or an empty file, or an earlier output of this kind."""
    if not path.is_file():
        return not path.exists()
    if not path.stat().st_size:
        return True
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return any(re.match(mark, contents) for mark in kind.marks)


def check_output(path: Path, kind: Kind, flag: str = "--output", inputs: Iterable[Path] = ()) -> None:
    """Call it before any long work. It makes the folder to write in."""
    if path.is_dir():
        raise DomainBedError(f"{flag} {path} is a folder: name a file.")
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise DomainBedError(f"{flag} {path} would overwrite an input: name another file.")
    if path.name.lower() in _RESERVED:
        raise DomainBedError(
            f"{flag} {path} has the name of one of a run's, a sweep's or a dataset's own files: give another."
        )
    if not may_write(path, kind):
        raise DomainBedError(
            f"{flag} {path} exists and is not {kind.name} that domainbed wrote: name another file, "
            "or move this one away."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise DomainBedError(f"cannot write in {path.parent}: give {flag} in a writable folder.")


def check_no_stale_onnx(model: Path) -> None:
    """For a command that replaces `model` and writes no ONNX form of it."""
    if model.exists() and (graph := model.with_suffix(".onnx")).exists():
        raise DomainBedError(f"{graph} would no longer agree with {model}: add --onnx, or delete it.")
