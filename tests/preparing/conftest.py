from types import SimpleNamespace

import numpy as np
import pytest

from domainbed.datasets.store import Store
from domainbed.scripts.prepare import main


@pytest.fixture
def prepare(tmp_path, capsys):
    """Runs the command on a path, or on text or bytes saved as in.csv."""

    def run(source, *flags, name="Mine", status=0):
        if isinstance(source, str | bytes):
            content, source = source, tmp_path / "in.csv"
            source.write_bytes(content.encode() if isinstance(content, str) else content)
        capsys.readouterr()
        returned = main([str(source), "--name", name, "--data_dir", str(tmp_path / "data"), *map(str, flags)])
        out, err = capsys.readouterr()
        assert returned == status, err
        if status:
            return err
        store = Store.open(tmp_path / "data" / name)
        examples = [
            (domain, store.class_names[label], np.array(inputs).tolist())
            for index, domain in enumerate(store.environments if store.kind != "images" else [])
            for label, inputs in zip(store.labels(index), store.inputs(index))
        ]
        return SimpleNamespace(store=store, examples=examples, out=out, err=err)

    return run


@pytest.fixture
def refusal(prepare):
    """The one line with which the command refuses."""

    def run(source, *flags, **options):
        message = prepare(source, *flags, status=2, **options).splitlines()[-1]
        assert message.startswith("error: ")
        return message

    return run
