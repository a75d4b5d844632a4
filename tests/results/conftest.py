import shutil

import pytest

from domainbed.scripts import collect_results


@pytest.fixture
def vlcs(shared, tmp_path):
    """A writable copy of DomainBed's published sweep."""
    copy = shutil.copytree(shared("compat/vlcs_sweep"), tmp_path / "vlcs", copy_function=shutil.copyfile)
    for folder in (copy, *copy.iterdir()):
        folder.chmod(0o755)
    return copy


@pytest.fixture
def collect(capsys):
    """Run collect_results, which must succeed, and return its standard output and error."""

    def run(sweep, *flags):
        status = collect_results.main(["--input_dir", str(sweep), *map(str, flags)])
        output = capsys.readouterr()
        assert status == 0, output.err
        return output

    return run
