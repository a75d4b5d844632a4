"""Files to examples: the one path by which both `prepare` and `predict` read."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from domainbed.errors import DomainBedError, note
from domainbed.preparing.array_reading import read_arrays
from domainbed.preparing.findings import Findings
from domainbed.preparing.recipe import ROLES, FileFormat, Recipe
from domainbed.preparing.rows import Examples
from domainbed.preparing.sources import PathPattern, Source, find_files
from domainbed.preparing.table_reading import TableReader, wanted_columns
from domainbed.preparing.tables import open_table

_SPLITS = ("train", "training", "val", "valid", "validation", "crossval", "test", "testing", "full")


def read_examples(
    root: Path, kinds: Sequence[str], recipe: Recipe, file_format: FileFormat, findings: Findings
) -> Iterator[tuple[Path, Examples]]:
    """Batches of examples, none empty, each with the file that it came from. `kinds` are as in `find_files`."""
    kind, sources, unread = _sources(root, kinds, recipe, findings.predicting)
    if unread != findings.unread:
        note(unread)
        findings.unread = unread
    for source in tqdm(sources, unit="file", leave=False, delay=2, disable=None):
        findings.files += 1
        if kind == "tables":
            wanted = [*wanted_columns(source, recipe).values(), *(findings.channels or ())]
            table = open_table(source.path, wanted, file_format)
            batches = TableReader(table, source, recipe, file_format, findings).examples()
        else:
            batches = read_arrays(source, recipe, findings) if kind == "arrays" else _image(source, findings)
        yield from ((source.path, examples) for examples in batches if len(examples))


def _sources(
    root: Path, kinds: Sequence[str], recipe: Recipe, predicting: bool
) -> tuple[str, list[Source], str]:
    pattern = PathPattern(recipe.pattern) if recipe.pattern else None
    if predicting:  # new files need not be laid out as the old ones were
        kind, sources, unread = find_files(root, kinds, None)
        sources = [Source(source.path, _fields_if_any(source.path, kind, pattern)) for source in sources]
        return kind, sources, unread
    for role in pattern.roles if pattern else ():
        if getattr(recipe, role):
            raise DomainBedError(f"the {role} is given by both --{role} and --pattern: keep one.")
    kind, sources, unread = find_files(root, kinds, pattern)
    if kind == "images" and not pattern:
        sources = [_by_folders(root, source.path) for source in sources]
    elif kind == "images" and not {"domain", "label"} <= sources[0].fields.keys():
        raise DomainBedError("for images, --pattern must hold both {domain} and {label}.")
    return kind, sources, unread


def _fields_if_any(path: Path, kind: str, pattern: PathPattern | None) -> dict[str, str]:
    if pattern is None:
        return {"label": Path(os.path.abspath(path)).parent.name} if kind == "images" else {}
    try:
        return pattern.match_end(path) or {}
    except DomainBedError:  # the name can be cut in two ways, so it gives no label
        return {}


def _by_folders(root: Path, path: Path) -> Source:
    folders = path.relative_to(root).parts[:-1]
    if len(folders) < 2:
        raise DomainBedError(
            f"{path} is not in a folder DOMAIN/CLASS/: move it, or describe the layout with --pattern, "
            "or give a manifest that lists the images."
        )
    if len(folders) > 2:
        raise DomainBedError(
            f"{path} lies deeper than DOMAIN/CLASS/: say which folders are which, as in "
            f"--pattern '{_likely_pattern(folders)}'."
        )
    return Source(path, {"domain": folders[0], "label": folders[1]})


def _likely_pattern(folders: Sequence[str]) -> str:
    roles = iter(("{domain}", "{label}"))
    parts = ["*" if folder.lower() in _SPLITS else next(roles, "*") for folder in folders]
    return "/".join([*parts, "*"]) if parts[-1] == "{label}" else "{domain}/{label}/**"


def _image(source: Source, findings: Findings) -> Iterator[Examples]:
    findings.kind = "images"
    codes = {role: findings.codes_of_path(role, source, 1) for role in ROLES}
    yield Examples.whole(np.array([source.path]), np.zeros(1, int), codes)[findings.named(codes)]
