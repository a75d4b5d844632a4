import json

import numpy as np
import pytest
import torch

from domainbed import DomainBedError, datasets
from domainbed.datasets.store import Store, StoreWriter
from tests.datasets.support import leftovers, png, write_files

WINDOWS = np.arange(6 * 5 * 2).reshape(6, 5, 2)


def write(folder, inputs=WINDOWS, kind="windows", **options):
    with StoreWriter(folder, kind, **options) as writer:
        writer.add("s10", inputs[:2], ["walk", "sit"], 7)
        writer.add("s2", inputs[2:3], "run", 1)
        writer.add("s10", inputs[3:], "run", [8, 8, 9])
        return writer.finish(channel_names=["a", "b"], preprocessing={"window": 5})


def test_what_is_written_is_served(data_dir):
    write(data_dir / "Mine")
    cls = datasets.find_dataset("Mine", data_dir)
    dataset = cls(data_dir, [0], {})
    assert (cls.ENVIRONMENTS, cls.FAMILY, dataset.input_shape) == (["s2", "s10"], "sensors", (2, 1, 5))
    assert (dataset.class_names, dataset.channel_names) == (["run", "sit", "walk"], ["a", "b"])
    assert dataset.preprocessing == {"kind": "windows", "window": 5}
    assert dataset[1].labels.tolist() == [2, 1, 0, 0, 0]
    assert dataset[1].recordings.tolist() == [7, 7, 8, 8, 9]
    assert [x[:, 0].T.tolist() for x, _ in dataset[1]] == WINDOWS[[0, 1, 3, 4, 5]].tolist()


@pytest.mark.parametrize(
    ("kind", "shape", "family"),
    [
        ("table", (4,), "tables"),
        ("arrays", (3, 50), "sensors"),
        ("arrays", (1, 28, 28), "small_images"),
        ("arrays", (3, 64, 64), "large_images"),
    ],
)
def test_the_family_follows_the_shape(data_dir, kind, shape, family):
    write(data_dir / "Mine", np.ones((6, *shape)), kind)
    cls = datasets.find_dataset("Mine", data_dir)
    assert family == cls.FAMILY
    assert torch.equal(cls(data_dir, [0], {})[0][0][0], torch.ones(shape))


def test_a_list_of_images(data_dir, tmp_path):
    files = {f"é {n}.png": png(n) for n in range(6)}
    paths = [write_files(tmp_path, files) / name for name in files]
    write(data_dir / "Mine", paths, "images")
    cls = datasets.find_dataset("Mine", data_dir)
    dataset = cls(data_dir, [0], {"image_size": 16})
    assert [(len(domain), domain.augments) for domain in dataset] == [(1, False), (5, True)]
    assert dataset[0].samples == [(str(paths[2]), 0)]
    paths[4].unlink()
    with pytest.raises(DomainBedError, match=r"é 4\.png cannot be read"):
        cls(data_dir, [0], {})


def test_the_fingerprint_follows_the_data_and_not_the_batches(data_dir):
    with StoreWriter(data_dir / "other", "windows") as writer:
        writer.add("s2", WINDOWS[2:3], "run", 1)
        writer.add("s10", WINDOWS[[0, 1, 3, 4, 5]], ["walk", "sit", "run", "run", "run"], [7, 7, 8, 8, 9])
        other = writer.finish()
    assert (
        other.fingerprint
        == write(data_dir / "a").fingerprint
        != write(data_dir / "b", WINDOWS + 1).fingerprint
    )


def test_a_store_is_replaced_only_on_request_and_on_success(data_dir):
    first = write(data_dir / "Mine")
    files = leftovers(data_dir)
    with pytest.raises(DomainBedError, match="already a dataset"):
        write(data_dir / "Mine")
    with pytest.raises(DomainBedError, match="too large for float32"):
        write(data_dir / "Mine", WINDOWS * 1e37, overwrite=True)
    assert Store.open(data_dir / "Mine") == first and leftovers(data_dir) == files
    second = write(data_dir / "Mine", WINDOWS + 1, overwrite=True)
    assert Store.open(data_dir / "Mine") == second != first and leftovers(data_dir) == files


def test_other_files_are_never_replaced(data_dir):
    write_files(data_dir, {"Mine/dataset.json": b'{"annotations": []}', "Yours/a.csv": b""})
    for name in ("Mine", "Yours"):
        with pytest.raises(DomainBedError, match="holds other files"):
            write(data_dir / name, overwrite=True)
    assert leftovers(data_dir) == ["a.csv", "dataset.json"]


def test_a_newer_format_is_refused(data_dir):
    path = write(data_dir / "Mine").folder / "dataset.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 2}))
    with pytest.raises(DomainBedError, match="upgrade domainbed"):
        datasets.find_dataset("Mine", data_dir)


def test_a_short_file_is_refused(data_dir):
    (write(data_dir / "Mine").folder / "part0.inputs").write_bytes(b"1234")
    with pytest.raises(DomainBedError, match=r"part0\.inputs is missing or cut short"):
        datasets.find_dataset("Mine", data_dir)(data_dir, [0], {})


def test_a_misspelt_name_is_corrected(data_dir):
    write(data_dir / "Wrist")
    with pytest.raises(DomainBedError, match="Did you mean Wrist"):
        datasets.find_dataset("wrist", data_dir)
