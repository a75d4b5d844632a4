"""Tables with gaps and text, their labels, and the formats that they are shared in."""

import numpy as np
import pandas as pd
import pytest

from domainbed.datasets.store import StoreWriter
from domainbed.errors import DomainBedError
from domainbed.preparing.checks import check_store
from domainbed.preparing.groups import deal_subjects


@pytest.fixture
def frame():
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"domain": np.repeat(list("abcd"), 100), "label": draw.choice(["ill", "well"], 400)})
    frame[["u", "v", "w"]] = draw.normal(5, 1, (400, 3)).round(4)
    return frame.assign(v=frame["v"].mask(draw.random(400) < 0.3))


def csv(frame):
    return frame.to_csv(index=False)


def table(made):
    return pd.DataFrame([values for _, _, values in made.examples], columns=made.store.channel_names)


def labels(made):
    return [label for _, label, _ in made.examples]


@pytest.mark.parametrize(
    ("kind", "value"), [("table", np.inf), ("table", 1e300), ("windows", np.nan), ("features", np.nan)]
)
def test_only_a_table_may_hold_a_gap_and_nothing_an_infinity(tmp_path, kind, value):
    with StoreWriter(tmp_path / "data", kind) as writer, pytest.raises(DomainBedError):
        writer.add("a", np.array([[value]]), "x")


def test_gaps_are_kept_dropped_or_refused(prepare, refusal, frame, tmp_path):
    made = prepare(csv(frame))
    np.testing.assert_array_equal(table(made), np.float32(frame[list("uvw")]))
    sizes = [usual for _, _, usual, _ in made.store.preprocessing["magnitudes"]]
    np.testing.assert_allclose(sizes, (frame[list("uvw")] ** 2).mean() ** 0.5, rtol=1e-6)
    assert len(prepare(csv(frame), "--missing", "drop", name="B").examples) == frame["v"].count()
    assert "column v" in refusal(csv(frame), "--missing", "error", name="C")
    np.savez(tmp_path / "in.npz", x=frame[list("uvw")], y=list(frame["label"]), domain=list(frame["domain"]))
    np.testing.assert_array_equal(table(prepare(tmp_path / "in.npz", name="C")), table(made))


def test_columns_are_judged_by_all_the_files(prepare, refusal, frame, tmp_path):
    first = frame["domain"] == "a"
    frame = frame.assign(
        late=frame["u"].mask(first) * 2, shy=np.where(first, 0, frame["w"]), never=np.nan, flat=3
    )
    frame["ward"] = pd.Series(["x", "y"] * 200).mask(first)
    (raw := tmp_path / "raw").mkdir()
    for name, rows in frame.groupby("domain"):
        rows.to_csv(raw / f"{name}.csv", index=False)
    found = table(prepare(raw))
    assert list(found) == [*"uvw", "late", "shy", "ward=x", "ward=y"]
    np.testing.assert_array_equal(found["late"], np.float32(frame["late"]))
    assert "never" in refusal(raw, "--channels", "u", "never", name="B")


def by_site(folder, frame, **changes):
    folder.mkdir()
    for name, rows in frame.groupby("domain"):
        changes.get(name, lambda same: same)(rows).to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.mark.parametrize("site", "ad")
@pytest.mark.parametrize(
    ("column", "flags"),
    [("u", ""), ("u", "--channels w u"), ("ward", ""), ("ward", "--categories ward"), ("Activity", "")],
)
def test_a_column_that_a_file_lacks_is_empty_there(prepare, frame, tmp_path, site, column, flags):
    frame = frame.assign(ward=["x", "y"] * 200, Activity=frame["w"] ** 2)
    made = prepare(
        by_site(tmp_path / "raw", frame, **{site: lambda rows: rows.drop(columns=column)}), *flags.split()
    )
    frame[column] = frame[column].mask(frame["domain"] == site)
    expected = pd.get_dummies(frame.iloc[:, 2:], prefix_sep="=")
    names = ["w", "u"] if "--channels" in flags else [*"uvw", "ward=x", "ward=y", "Activity"]
    assert made.store.channel_names == names and f"{site} ({column})" in made.err
    np.testing.assert_array_equal(table(made), expected[names].to_numpy(np.float32))


def test_files_that_each_lack_another_column(prepare, frame, tmp_path):
    def made(columns):
        lacks = {site: lambda rows, one=one: rows.drop(columns=one) for site, one in zip("abcd", columns)}
        return table(prepare(by_site(tmp_path / columns, frame, **lacks), name=columns))

    one, other = made("uvww"), made("wvuu")
    assert list(one) == list(other) and sorted(one) == list("uvw")
    np.testing.assert_array_equal(one["u"], np.float32(frame["u"].mask(frame["domain"] == "a")))


@pytest.mark.parametrize("site", "ad")
def test_a_column_that_is_spelt_otherwise_is_no_gap(prepare, refusal, frame, tmp_path, site):
    frame["notes"] = "ok"
    raw = by_site(
        tmp_path / "raw", frame, **{site: lambda rows: rows.rename(columns={"u": "you", "notes": "n"})}
    )
    assert all(word in refusal(raw) for word in ("--rename", "you", f"{site}.csv"))
    np.testing.assert_array_equal(table(prepare(raw, "--rename", "you=u")), np.float32(frame[list("uvw")]))


def test_a_file_may_not_lack_its_label_nor_a_channel_where_gaps_are_not_kept(refusal, frame, tmp_path):
    assert "d.csv" in refusal(by_site(tmp_path / "one", frame, d=lambda rows: rows.drop(columns="label")))
    raw = by_site(tmp_path / "two", frame, d=lambda rows: rows.drop(columns="u"))
    assert "d.csv" in refusal(raw, "--missing", "drop")


def test_text_with_few_values_is_a_category_and_every_gap_is_one_value(prepare, frame):
    frame["smoker"] = ["yes", "no", "", "?", "NA", "unknown", " n/a", "null"] * 50
    frame.loc[7, "smoker"] = "-9"
    frame["name"] = [f"person {number}" for number in range(400)]
    frame[["patient", "visited", "comment"]] = [
        ["p1", "2020-01-02", "ok"],
        ["p2", "2020-01-03", "late"],
    ] * 200
    made = prepare(csv(frame), "--missing_values", "unknown", "smoker=-9")
    assert made.store.channel_names == [*"uvw", "smoker=no", "smoker=yes"]
    assert table(made).iloc[:8, 3:].to_numpy().tolist() == [[0, 1], [1, 0], *[[0, 0]] * 6]
    assert made.store.preprocessing["categories"] == ["smoker"]


@pytest.mark.parametrize("words", [1, 380])
def test_a_word_among_numbers_makes_no_category(refusal, frame, words):
    frame["dose"] = ["unknown"] * words + [str(number % 7) for number in range(400 - words)]
    assert "row 2, column dose" in refusal(csv(frame))


@pytest.mark.parametrize("values", ["18-24,25-64,65+", "1-10,11-50,51+,0", "0,0,0,0,A,B,AB", "5 mg,10 mg"])
def test_recurring_values_that_are_mostly_no_numbers_are_a_category(prepare, frame, values):
    frame["band"] = np.resize(values.split(","), 400)
    expected = pd.get_dummies(frame[["band"]], prefix_sep="=")
    found = table(prepare(csv(frame))).iloc[:, 3:]
    pd.testing.assert_frame_equal(found, expected.astype(float), check_like=True)


@pytest.mark.parametrize(
    "cells",
    [
        [f"{number} kg" for number in range(30)],
        [f"{number} kg" for number in range(400)],
        ["unknown", "1"],
        ["lost", "late", "refused", *"01" * 200],
        [cell for number in range(200) for cell in (f"remark {number}", "1")],
    ],
)
def test_numbers_with_a_unit_or_stray_words_are_no_category(refusal, frame, cells):
    assert "row 2, column dose" in refusal(csv(frame.assign(dose=np.resize(cells, 400))))


def test_truth_is_one_channel_and_a_constant_amount_none(prepare, frame):
    made = prepare(csv(frame.assign(smokes=[True, False] * 200, dose="5 mg")))
    assert made.store.channel_names == [*"uvw", "smokes"]


def test_a_code_for_a_gap_in_one_column(prepare, refusal, frame):
    frame.loc[:9, ["u", "w"]] = 0
    found = table(prepare(csv(frame), "--missing_values", "u=0"))
    assert found["u"].isna().sum() == 10 and not found["w"].isna().any()
    for flags in (("--missing_values", "uu=0"), ("--ignore_columns", "uu")):
        assert flags[0] in refusal(csv(frame), *flags, name="B")


@pytest.mark.parametrize("kind", ["text", "finer", "only for one class", "number"])
def test_a_copy_of_the_label_is_found_through_its_gaps(prepare, refusal, frame, kind):
    is_ill, draw = frame["label"] == "ill", np.random.default_rng(1)
    finer = pd.Series(np.where(is_ill, draw.choice(["flu", "cold"], 400), draw.choice(["fit", "fine"], 400)))
    copy = {"text": frame["label"], "finer": finer, "number": is_ill * 3.0}.get(kind)
    frame["verdict"] = finer.where(is_ill) if copy is None else copy.mask(draw.random(400) < 0.3)
    assert "--ignore_columns verdict" in refusal(csv(frame))
    assert prepare(csv(frame), "--ignore_columns", "verd*").store.channel_names == list("uvw")


@pytest.mark.parametrize("classes", [["ill", "well"], ["ill", "well", "cured"]])
@pytest.mark.parametrize("values", [np.arange(400) * 7 % 90, ["flu", "cold"] * 200], ids=["number", "text"])
def test_a_column_that_is_filled_for_one_class_is_a_leak(prepare, refusal, frame, classes, values):
    frame["label"] = np.random.default_rng(1).choice(classes, 400)
    frame["after"] = pd.Series(values).where(frame["label"] == "ill")
    assert "--ignore_columns after," in refusal(csv(frame))
    with pytest.raises(DomainBedError, match="after"):
        check_store(prepare(csv(frame), "--accept", "leaks").store)
    frame["after"] = pd.Series(values).where((frame["label"] == "ill") | (frame.index % 5 == 0))
    assert len(prepare(csv(frame), name="B").examples) == 400


def test_copied_rows_and_other_units_are_found_through_gaps(refusal, frame):
    copies = frame[frame["domain"] == "a"].assign(domain="e")
    assert "--accept repeats" in refusal(csv(pd.concat([frame, copies])))
    assert "--accept repeats" in refusal(csv(pd.concat([frame, copies.round(3)])))
    frame.loc[frame["domain"] == "c", "v"] *= 1000
    assert "v@c=1/1000" in refusal(csv(frame))


@pytest.mark.parametrize("flags", [(), ("--window", 2, "--window_label", "majority")])
def test_activity_is_a_channel_where_it_is_measured(prepare, frame, flags):
    measured = np.random.default_rng(0).integers(0, 300, 400)
    assert "Activity" in prepare(csv(frame.assign(Activity=measured)), *flags).store.channel_names
    coded = np.arange(400) // 30 % 6
    assert "Activity" not in prepare(csv(frame.assign(Activity=coded)), *flags, name="B").store.channel_names


def test_a_part_of_a_column_names_the_subject(prepare, refusal, frame):
    frame["sample"] = frame.pop("domain") + "_" + frame.index.astype(str)
    assert prepare(csv(frame), "--domain", "sample:[^_]+").store.environments == list("abcd")
    assert "regular expression" in refusal(csv(frame), "--domain", "sample:[", name="B")


def test_subjects_of_one_class_each_give_every_group_every_class():
    classes = {f"m{number}": [name] for number, name in enumerate("aabbacbc")}
    assert all(
        {classes[one][0] for one in group} == set("abc") for group in deal_subjects(classes, 2).values()
    )


@pytest.mark.parametrize(
    ("cells", "flags", "expected"),
    [
        ("0 0.0 1 2.5", "0=well >0=ill", "well well ill ill"),
        ("1 2 3 4", "<=2=low >=4=high", "low low 3 high"),
        ("1 2 1 2", "1=2 2=1", "2 1 2 1"),
        ("sit walk run jump", "walk,run=moving *=other", "other moving moving other"),
        ("A a N x", "A=S N=N *=rest --lookalikes keep --ignore_labels rest", "S N"),
        ("Walk walk sit sit", "walk=moving --lookalikes merge", "moving moving sit sit"),
        ("9 0 1 9.0", ">0=ill --ignore_labels 9 --lookalikes merge", "0 ill"),
    ],
)
def test_mapped_labels(prepare, frame, cells, flags, expected):
    made = prepare(csv(frame[:4].assign(label=cells.split())), "--map_labels", *flags.split())
    assert labels(made) == expected.split()


@pytest.mark.parametrize(
    ("cell", "cause"), [("Walk", "--lookalikes"), ("NA", "--ignore_labels"), ("1,234", "--decimal")]
)
def test_a_label_whose_mapping_is_in_doubt(refusal, frame, cell, cause):
    text = csv(frame[:3].assign(label=["walk", "sit", cell]))
    assert cause in refusal(text, "--map_labels", "walk=moving", ">5=high", "*=other")


@pytest.mark.parametrize("flag", [("--map_labels", "Ill=1"), ("--ignore_labels", "Ill")])
def test_no_row_is_blamed_for_a_flags_spelling(refusal, frame, flag):
    assert flag[0] in (message := refusal(csv(frame), *flag)) and "in.csv" not in message


@pytest.mark.parametrize(
    ("cells", "flags", "expected"),
    [
        ("0 -9.0 2 -9", "--missing_values=-9 --map_labels 0=well *=ill", "well ill"),
        ("0 -9 2 1", "--missing_values=-9 --map_labels <1=well >=1=ill", "well ill ill"),
        ("0 -9 1 1", "--missing_values=-9", "0 1 1"),
        ("0 9 1 9.0", "--missing_values grade=9 --map_labels 0=well *=ill", "well ill"),
        ("0 9 1 9.0", "--missing_values 9 --ignore_labels 9 --map_labels 0=well *=ill", "well ill"),
        ("0 1 0.0 2", "--missing_values 0 --map_labels 0=well *=ill", "well ill well ill"),
        ("0 1 0 1", "--missing_values u=0", "0 1 0 1"),
    ],
)
def test_a_label_that_is_a_missing_value(prepare, frame, cells, flags, expected):
    text = csv(frame[:4].drop(columns="label").assign(grade=cells.split()))
    assert labels(prepare(text, "--label", "grade", *flags.split())) == expected.split()


@pytest.mark.parametrize("mapping", [(), ("--map_labels", "1=ill", "*=well")])
@pytest.mark.parametrize(("cell", "mark"), [("0", "0"), ("-1.0", "-1"), ("0", "*=0")])
def test_a_missing_value_that_may_be_a_class(refusal, frame, cell, mark, mapping):
    text = csv(frame[:4].assign(label=["1", cell, "2", "1"]))
    message = refusal(text, f"--missing_values={mark}", *mapping)
    assert "row 3, column label" in message and "--missing_values" in message


def test_arff_categories_may_be_numbers_or_not_ascii(prepare, refusal, tmp_path):
    head = "% plots\n@relation r\n@attribute domain {a}\n@attribute größe real\n@attribute grade {1,2}\n"
    text = head + "@attribute label {süß,'a & b'}\n@data\na,1.5,1,'a & b'\na,?,2,süß\na,2,?,süß\n"
    (path := tmp_path / "in.arff").write_text(text, encoding="utf-8")
    made = prepare(path)
    assert made.store.channel_names == ["größe", "grade=1", "grade=2"] and labels(made) == [
        "a & b",
        "süß",
        "süß",
    ]
    np.testing.assert_array_equal(table(made), [[1.5, 1, 0], [np.nan, 0, 1], [2, 0, 0]])
    for damaged in (
        text.replace("real", "string"),
        text + "a,1\n",
        text + "a,1,5,2,süß\n",
        text + "a,1,2,süß,7\n",
        head,
    ):
        path.write_text(damaged, encoding="utf-8")
        assert "in.arff" in refusal(path, name="B")


def test_svmlight_files_of_different_widths(prepare, refusal, tmp_path):
    (raw := tmp_path / "raw").mkdir()
    (raw / "a.dat").write_text("# made up\n-1\n+1 1:0.5 2:3 # good\n")
    (raw / "b.dat").write_text("-1 0:2 3:-1e-2\n1 2:7\n")
    made = prepare(raw, "--pattern", "{domain}.dat")
    assert made.store.channel_names == [f"feature_{number}" for number in range(4)]
    np.testing.assert_array_equal(
        table(made), np.float32([[0, 0, 0, 0], [0, 0.5, 3, 0], [2, 0, 0, -0.01], [0, 0, 7, 0]])
    )
    assert labels(made) == ["-1", "1"] * 2
    (raw / "b.dat").write_text("1 2:7\n1 2:x\n")
    assert "b.dat" in refusal(raw, "--pattern", "{domain}.dat", name="B")
