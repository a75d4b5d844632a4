"""Resumable, verified downloads."""

import hashlib
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from domainbed.errors import DomainBedError

_TIMEOUT_SECONDS = 60
_RETRIES = 3
_BY_HAND = "get the file another way and pass it with --archive."


@dataclass(frozen=True)
class Remote:
    url: str
    filename: str
    checksum: str | None = None  # "algorithm:hex"


def fetch(remote: Remote, downloads: Path) -> Path:
    """The file, in a folder of its own under `downloads`, where an interrupted download carries on."""
    path = downloads / remote.filename / remote.filename
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        _download(remote.url, path)
    if problem := _page_instead(path) or _checksum_problem(path, remote.checksum):
        shutil.rmtree(path.parent)
        raise DomainBedError(f"{remote.url} {problem}, or {_BY_HAND}")
    return path


def is_web_page(path: Path) -> bool:
    with open(path, "rb") as file:
        return re.match(rb"(\xef\xbb\xbf)?\s*<(!|\?xml|html|head|body)", file.read(1024), re.I) is not None


def _download(url: str, path: Path) -> None:
    import gdown
    import requests

    is_resumed = any(part.stat().st_size for part in path.parent.iterdir())
    try:
        gdown.download(
            url,
            str(path),
            resume=True,
            use_cookies=False,
            timeout=_TIMEOUT_SECONDS,
            retries=_RETRIES,
            log_messages={"start": "", "output": ""},
        )
    except requests.HTTPError as error:
        status = getattr(error.response, "status_code", "an error")
        raise DomainBedError(f"{url} answered HTTP {status}. Try again later, or {_BY_HAND}") from error
    except gdown.exceptions.FileURLRetrievalError as error:
        raise DomainBedError(f"{url} {_refusal(str(error))}, or {_BY_HAND}") from error
    except (gdown.exceptions.DownloadError, requests.RequestException) as error:
        parts = [part for part in path.parent.iterdir() if part.stat().st_size]
        if "byte range" in str(error):  # this server cannot resume, so what we hold is of no use
            for part in parts:
                part.unlink()
            if is_resumed:
                return _download(url, path)
        if parts:
            advice = "was cut off. Run the command again to resume"
        else:
            advice = f"could not be reached ({type(error.__cause__ or error).__name__}). Check the connection"
        raise DomainBedError(f"{url} {advice}, or {_BY_HAND}") from error


def _page_instead(path: Path) -> str | None:
    if not is_web_page(path):
        return None
    with open(path, errors="replace") as file:
        return _refusal(file.read(1 << 20))


def _refusal(page: str) -> str:
    if re.search(r"quota\s+exceeded|too\s+many\s+users", page, re.I):
        return "is over its download quota. Try again in a day"
    return "gave a web page in place of the file, so the link may be dead. Try again later"


def _checksum_problem(path: Path, checksum: str | None) -> str | None:
    if checksum is None:
        return None
    algorithm, expected = checksum.split(":")
    with open(path, "rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()
    if found == expected:
        return None
    return f"gave a file whose {algorithm} checksum is {found}, not {expected}. Try again"
