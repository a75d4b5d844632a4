"""Which files to read, and what their paths say about them."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from domainbed.errors import DomainBedError
from domainbed.preparing.names import listing, path_ends_with, tidy
from domainbed.preparing.recipe import ROLES, FileFormat, Recipe
from domainbed.system.image_folders import IMAGE_SUFFIXES

PARQUET_SUFFIXES = (".parquet", ".pq")
EXCEL_SUFFIXES = (".xlsx", ".xlsm")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SOUND_SUFFIXES = (".wav", ".flac")
EDF_SUFFIXES = (".edf", ".bdf")
SIGNAL_SUFFIXES = (*SOUND_SUFFIXES, *EDF_SUFFIXES, ".hea")
_SUFFIXES = {"tables": (".csv", ".tsv", *PARQUET_SUFFIXES), "arrays": (".npz",), "images": IMAGE_SUFFIXES}
_TEXT = (".txt", ".dat", ".tab")
# Beside CSV files these are notes, so each set is read only where there is none of those before it.
_TABLES_IF_NOTHING_ELSE = (
    (".arff",),
    (".svm", ".libsvm", ".svmlight"),
    _TEXT,
    (".mat",),
    EXCEL_SUFFIXES,
    JSON_SUFFIXES,
)
_FORMATS = "text tables, Parquet, .xlsx, .mat, JSON, ARFF, svmlight, .wav, .flac, WFDB, EDF, .npz and images"
_UNREAD = {
    **dict.fromkeys((".xls", ".ods", ".numbers"), "this spreadsheet format"),
    **dict.fromkeys(
        (".zip", ".gz", ".tar", ".tgz", ".bz2", ".xz", ".7z", ".rar"), "an archive, which you must unpack,"
    ),
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".nc"), "HDF5 or netCDF"),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth"), "a pickle, which could run code,"),
    **dict.fromkeys((".cwa", ".gt3x", ".fit", ".c3d"), "this device format"),
    **dict.fromkeys((".mp3", ".m4a", ".ogg", ".aac"), "this sound format"),
    **dict.fromkeys(
        (".npy", ".xml", ".html", ".pdf", ".feather", ".db", ".sqlite", ".rds", ".sav"), "this format"
    ),
    ".ts": "the .ts format of sktime and aeon",
}
_SPLITS = ("train", "training", "val", "valid", "validation", "crossval", "test", "testing", "full")


@dataclass(frozen=True)
class DataFile:
    path: Path
    fields: dict[str, str] = field(default_factory=dict)  # by role
    frame: Any = field(default=None, compare=False)  # a DataFrame that stands in for the file


class Found(NamedTuple):
    root: Path
    kind: str  # "tables", "arrays" or "images"
    files: list[DataFile]
    unread: str  # a note on the files that were passed over, if any


class PathPattern:
    """`{domain}/{label}_{recording}.csv`. `*` skips part of a name, `**` folders; `{label:REGEX}` is exact."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._pieces = re.split(r"(\{(?:[^{}]|\{[^{}]*\})*\}|\*\*/?|\*)", tidy(text).removeprefix("./"))
        self.roles = [piece[1:-1].partition(":")[0] for piece in self._pieces[1::2] if piece[0] == "{"]
        if set(self.roles) - {*ROLES, "sensor"} or len(set(self.roles)) < len(self.roles):
            raise DomainBedError(
                f"--pattern {text} may hold each of {{domain}}, {{label}}, {{recording}} and {{sensor}} once; "
                "write * for any other part."
            )
        self.ending = _suffix(Path(f"name{self._pieces[-1]}"))  # that it names, if any
        try:
            self._greedy, self._lazy = (re.compile(self._regex(more), re.IGNORECASE) for more in ("+", "+?"))
        except re.error as error:
            raise DomainBedError(f"--pattern {text} holds a wrong regular expression: {error}.") from None

    def match(self, path: Sequence[str]) -> dict[str, str] | None:
        text = tidy("/".join(path))
        longest, shortest = self._greedy.fullmatch(text), self._lazy.fullmatch(text)
        if not (longest and shortest):
            return None
        if longest.groupdict() == shortest.groupdict():
            return longest.groupdict()
        # In stairs_up_1.csv only one way of cutting the name makes the recording a number.
        numbered = [way for way in (longest, shortest) if way.groupdict().get("recording", "")[:1].isdigit()]
        if len(numbered) == 1:
            return numbered[0].groupdict()
        raise DomainBedError(
            f"--pattern {self.text} fits {text} as {longest.groupdict()} and as {shortest.groupdict()}. "
            "Narrow a field with a regular expression, such as {domain:[^_]+}."
        )

    def match_end(self, path: Path) -> dict[str, str] | None:
        """As `match`, for a file that is not under a known root."""
        parts = Path(os.path.abspath(path)).parts
        endings = (self.match(parts[start:]) for start in reversed(range(1, len(parts))))
        return next((fields for fields in endings if fields is not None), None)

    def _regex(self, more: str) -> str:
        def translated(piece: str) -> str:
            if piece[0] == "*":
                return {"*": f"[^/]{more.replace('+', '*')}", "**": ".*", "**/": "(?:.*/)?"}[piece]
            role, _, regex = piece[1:-1].partition(":")
            return f"(?P<{role}>{regex or '[^/]' + more})"

        return "".join(
            translated(piece) if place % 2 else re.escape(piece) for place, piece in enumerate(self._pieces)
        )


def find_files(root: Path, kinds: Sequence[str], recipe: Recipe, file_format: FileFormat) -> Found:
    """The files of a dataset: those of the commonest of `kinds` that fit --pattern."""
    pattern = PathPattern(recipe.pattern) if recipe.pattern else None
    for role in pattern.roles if pattern else ():
        if getattr(recipe, role):
            raise DomainBedError(f"the {role} is given by both --{role} and --pattern: keep one.")
    found = _search(root, kinds, pattern, _excluded(file_format), pattern.ending if pattern else "")
    if found.kind != "images":  # with --path, the other files are the images that the table lists
        return found._replace(unread="") if recipe.path else found
    if flags := [f"--{role}" for role in ROLES if getattr(recipe, role)]:
        raise DomainBedError(
            f"{' and '.join(flags)} must name columns, and {root} is a folder of images. {found.unread} To take them "
            "from a table, give its column of paths with --path, or make them of its columns: --path 'img/{id}.png'."
        )
    if pattern and not {"domain", "label"} <= set(pattern.roles):
        raise DomainBedError("for images, --pattern must hold both {domain} and {label}.")
    return found if pattern else found._replace(files=_by_folders(root, [file.path for file in found.files]))


def find_new_files(root: Path, kinds: Sequence[str], recipe: Recipe, file_format: FileFormat) -> Found:
    """The files to predict on, which need not be laid out as the dataset's were."""
    pattern = PathPattern(recipe.pattern) if recipe.pattern else None
    found = _search(root, kinds, None, _excluded(file_format), pattern.ending if pattern else "")
    files = [DataFile(file.path, _fields_if_any(file.path, found.kind, pattern)) for file in found.files]
    of_sensors = [file for file in files if "sensor" in file.fields]
    if len({file.fields["sensor"] for file in of_sensors}) >= min(2, max(1, len(recipe.sensors))):
        return found._replace(files=of_sensors)
    return found._replace(files=[DataFile(file.path) if "sensor" in file.fields else file for file in files])


def _excluded(file_format: FileFormat) -> list[str]:
    """The endings of the paths that are not data. Files of labels are among them."""
    labels = re.sub(r"\{\w+\}", "*", Path(file_format.labels or "").name)
    return [*file_format.exclude, *[labels] * bool(labels and not labels.startswith("*."))]


def _search(
    source: Path, kinds: Sequence[str], pattern: PathPattern | None, excluded: Sequence[str], ending: str
) -> Found:
    """The commonest of `kinds` at `source`, its files that fit `pattern`, and a note on any others.

    Files with `ending` are tables, unless it is that of another format.
    """
    if not source.exists():
        raise DomainBedError(f"{source} does not exist: check the path.")
    if not source.is_dir():
        return Found(source, _kind_of(source, kinds), [_single_file(source, pattern)], "")
    paths = [path for path in _walk(source) if not any(path_ends_with(path, end) for end in excluded)]
    matches = {path: pattern.match(path.relative_to(source).parts) if pattern else {} for path in paths}
    sources = [DataFile(path, fields) for path, fields in matches.items() if fields is not None]
    by_kind = {kind: _with_suffix(sources, _SUFFIXES[kind]) for kind in kinds}
    if "tables" in kinds and len(signals := _with_suffix(sources, SIGNAL_SUFFIXES)):
        outnumber = not ending and len(signals) > len(by_kind["tables"])
        if (
            outnumber
            or ending in SIGNAL_SUFFIXES
            or not (by_kind["tables"] or _with_suffix(sources, [ending]))
        ):
            by_kind["tables"] = signals
    named = [ending] if ending and ending not in (*_UNREAD, *IMAGE_SUFFIXES, ".npz") else []
    for suffixes in (named, *_TABLES_IF_NOTHING_ELSE) if "tables" in kinds else ():
        if not any(by_kind.values()):
            by_kind["tables"] = _with_suffix(sources, suffixes)
    kind = max(by_kind, key=lambda kind: len(by_kind[kind]))
    read = {found.path for found in by_kind[kind]}
    others = sorted(
        path for path in set(paths) - read if path.with_suffix(".hea") not in read
    )  # a record's parts
    names = listing((path.relative_to(source).as_posix() for path in others), 3)
    if not by_kind[kind]:
        for found in sources:
            _refuse_if_unread(found.path)
        if sources and pattern and "tables" in kinds and not ending:
            raise DomainBedError(
                f"{sources[0].path} has an ending that is not known. If it is a text table, end --pattern "
                f"with {sources[0].path.suffix or 'its name'}."
            )
        fitting = f" that fit --pattern {pattern.text}" if pattern else ""
        raise DomainBedError(f"{source} has no {' or '.join(kinds)}{fitting}: it holds {names or 'nothing'}.")
    unread = f"Not read, as they are of another kind{' or do not fit --pattern' if pattern else ''}: {names}."
    return Found(source, kind, by_kind[kind], unread if others else "")


def is_signals(path: Path) -> bool:
    """A WFDB record may be named by its samples' file."""
    return _suffix(path) in SIGNAL_SUFFIXES or (path.suffix == ".dat" and path.with_suffix(".hea").is_file())


def is_annotations(path: Path) -> bool:
    """Those of a WFDB record lie beside its header, under any ending."""
    tables = (*_SUFFIXES["tables"], *itertools.chain(*_TABLES_IF_NOTHING_ELSE))
    return _suffix(path) in EDF_SUFFIXES or (
        _suffix(path) not in tables and path.with_suffix(".hea").is_file()
    )


def _suffix(path: Path) -> str:
    """That of the text table within, if it is compressed."""
    suffix, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    return inner if suffix == ".gz" and inner in (".csv", ".tsv", *_TEXT) else suffix


def _refuse_if_unread(path: Path) -> None:
    if name := _UNREAD.get(_suffix(path)):
        raise DomainBedError(f"{path}: {name} is not read. The formats that are: {_FORMATS}.")


def _kind_of(path: Path, kinds: Sequence[str]) -> str:
    _refuse_if_unread(path)
    suffix = _suffix(path)
    kind = next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), "tables")
    if kind not in kinds or not path.is_file():
        usable = ", ".join(suffix for kind in kinds for suffix in _SUFFIXES[kind][:3])
        raise DomainBedError(
            f"{path} cannot be read here: give a file or a folder of files saved as {usable}."
        )
    return kind


def _single_file(path: Path, pattern: PathPattern | None) -> DataFile:
    fields = pattern.match_end(path) if pattern else {}
    if fields is None:
        raise DomainBedError(
            f"{path} does not fit --pattern: correct the pattern, or name the columns instead."
        )
    return DataFile(path, fields)


def _with_suffix(sources: list[DataFile], suffixes: Sequence[str]) -> list[DataFile]:
    found = [source for source in sources if _suffix(source.path) in suffixes]
    paths = {source.path for source in found}
    # A table that was unpacked beside its archive is read once.
    return [one for one in found if one.path.suffix.lower() != ".gz" or one.path.with_suffix("") not in paths]


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Visible files in a fixed order, following links but not in circles."""
    if (real := folder.resolve()) in above:
        return
    entries = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "~$", "__MACOSX"))]
    yield from (path for path in entries if not path.is_dir())
    for path in filter(Path.is_dir, entries):
        yield from _walk(path, above | {real})


def _fields_if_any(path: Path, kind: str, pattern: PathPattern | None) -> dict[str, str]:
    if pattern is None:
        return {"label": Path(os.path.abspath(path)).parent.name} if kind == "images" else {}
    try:
        return pattern.match_end(path) or {}
    except DomainBedError:  # the name can be cut in two ways, so it gives no label
        return {}


def _by_folders(root: Path, paths: list[Path]) -> list[DataFile]:
    """A level of folders that has one name everywhere, as in DOMAIN/images/CLASS/, is neither."""
    folders = [path.relative_to(root).parts[:-1] for path in paths]
    levels = list(zip(*folders)) if len(set(map(len, folders))) == 1 else []
    spare = [place for place, names in enumerate(levels) if len(set(names)) == 1]
    spare = spare if len(levels) - len(spare) >= 2 else []
    files = []
    for path, own in zip(paths, folders):
        telling = [folder for place, folder in enumerate(own) if place not in spare]
        if len(telling) < 2:
            raise DomainBedError(
                f"{path} is not in a folder DOMAIN/CLASS/: move it, or describe the layout with --pattern, "
                "or give a manifest that lists the images."
            )
        if len(telling) > 2:
            raise DomainBedError(
                f"{path} lies deeper than DOMAIN/CLASS/: say which folders are which, as in "
                f"--pattern '{_likely_pattern(own, spare)}'."
            )
        files.append(DataFile(path, dict(zip(("domain", "label"), telling))))
    return files


def _likely_pattern(folders: Sequence[str], spare: Sequence[int]) -> str:
    roles = iter(("{domain}", "{label}"))
    parts = [
        "*" if place in spare or folder.lower() in _SPLITS else next(roles, "*")
        for place, folder in enumerate(folders)
    ]
    if "{label}" not in parts:
        return "{domain}/{label}/**"
    return "/".join([*parts[: parts.index("{label}") + 1], "*" if parts[-1] == "{label}" else "**"])
