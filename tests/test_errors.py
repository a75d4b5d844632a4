from domainbed.errors import counted, one_line


def test_only_one_thing_is_singular():
    assert [counted(n, "bad row") for n in (0, 1, 2000)] == ["0 bad rows", "1 bad row", "2,000 bad rows"]


def test_a_cause_that_is_cut_short_says_so():
    assert one_line(OSError("No such\n  model.")) == "OSError: No such model"
    assert one_line(OSError("x" * 200)) == f"OSError: {'x' * 160} [...]"
