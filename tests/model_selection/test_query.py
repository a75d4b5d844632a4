import math

import pytest

from domainbed.lib.query import Q, hashable, make_selector_fn


def test_selectors():
    item = {"a": {"b": 1}, "c": 2}
    assert make_selector_fn(" a . b ")(item) == 1
    assert make_selector_fn("a.b, c")(item) == (1, 2)
    assert make_selector_fn(len) is len
    with pytest.raises(TypeError):
        make_selector_fn(3)


def test_groups_are_sorted_and_keys_may_be_unhashable():
    items = Q([{"k": [2], "v": 1}, {"k": [1], "v": 2}, {"k": [2], "v": 3}])
    assert items.group_map("k", lambda key, group: (key, group.select("v").sum())) == [([1], 2), ([2], 4)]
    assert items.select("k").unique() == [[2], [1]]
    assert items.filter_equals("k", [2]).len() == 2
    assert hashable({"a": 1, "b": 2}) == hashable({"b": 2, "a": 1})


def test_map_unpacks_only_for_several_arguments():
    pairs = Q([(1, 2), (3, 4)])
    assert pairs.map(lambda a, b: a * b) == [2, 12]
    assert pairs.map(lambda pair: pair[0]) == [1, 3]
    assert pairs.flatten().filter(lambda x: x > 1) == [2, 3, 4]


def test_order_and_statistics():
    values = Q([3.0, math.nan, None, -math.inf, 1.0]).filter_not_none()
    assert math.isnan(values.sorted()[0]) and values.sorted()[1:] == [-math.inf, 1.0, 3.0]
    assert (values.filter_not_nan().min(), values.filter_not_nan().max()) == (-math.inf, 3.0)
    assert Q([1, 3]).mean_std() == (2, 1)
    assert math.isnan(Q().mean())
    assert Q([("a", 1), ("b", 1)]).argmax(lambda pair: pair[1]) == ("a", 1)
