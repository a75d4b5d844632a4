"""Small images, archives and folders for the dataset tests."""

import io
import tarfile
import zipfile

import numpy as np
from PIL import Image

PACS_DOMAINS = ("art_painting", "cartoon", "photo", "sketch")


def picture(seed=0, height=20, width=24):
    """Smooth colours, different for each seed."""
    coarse = np.random.RandomState(seed).randint(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def png(seed=0, height=20, width=24):
    buffer = io.BytesIO()
    picture(seed, height, width).save(buffer, "png")
    return buffer.getvalue()


def image_tree(prefix, domains, classes=("cat", "dog"), count=2):
    names = [f"{prefix}{d}/{c}/{n}.png" for d in domains for c in classes for n in range(count)]
    return {name: png(seed) for seed, name in enumerate(names)}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files, links=None, mode="w:gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, target in (links or {}).items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def leftovers(data_dir):
    """Every file in a data folder but the empty locks."""
    return sorted(path.name for path in data_dir.rglob("*") if path.is_file() and path.suffix != ".lock")
