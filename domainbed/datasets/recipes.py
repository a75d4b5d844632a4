"""Recognising data that one of our recipes made, and naming the classes that its files only number or abbreviate."""

import functools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from domainbed.datasets.store import Store


def _numbered(*names: str) -> dict[str, str]:
    return {str(number): name for number, name in enumerate(names, 1)}


# From HAPT's activity_labels.txt, the READMEs of EMG and MotionSense, and, shortened, UTD-MHAD's list of actions.
_NAMES = {
    "HAPT": _numbered("walking", "walking upstairs", "walking downstairs", "sitting", "standing", "laying"),
    "EMG": _numbered(
        "hand at rest", "fist", "wrist flexion", "wrist extension", "radial deviation", "ulnar deviation"
    ),
    "MotionSense": {
        "dws": "downstairs", "jog": "jogging", "sit": "sitting", "std": "standing", "ups": "upstairs",
        "wlk": "walking",
    },
    "UTDMHAD": _numbered(
        "swipe left", "swipe right", "wave", "clap", "throw", "cross arms", "basketball shoot", "draw x",
        "draw circle clockwise", "draw circle counter-clockwise", "draw triangle", "bowling", "boxing",
        "baseball swing", "tennis forehand", "arm curl", "tennis serve", "push", "knock on door", "catch",
        "pick up and throw", "jogging in place", "walking in place", "sit to stand", "stand to sit",
        "forward lunge", "squat",
    ),
}  # fmt: skip


def class_names(store: Store) -> list[str]:
    """In the store's order. A user's own data, under a built-in's name or by its recipe, keeps its labels."""
    name, labels = store.folder.name, store.class_names
    if name not in _NAMES or store.preprocessing.get("pattern") != _recipes()[name]["pattern"]:
        return labels
    return [_NAMES[name].get(label, label) for label in labels]


def is_cut_by_a_recipe(preprocessing: Mapping[str, Any]) -> bool:
    """Only the recipes of sliding windows have published splits to follow."""
    keys = ("pattern", "window", "stride")
    sliding = (recipe for recipe in _recipes().values() if "stride" in recipe)
    return any(all(preprocessing.get(key) == recipe.get(key) for key in keys) for recipe in sliding)


@functools.cache
def _recipes() -> dict[str, dict[str, Any]]:
    files = (resources.files("domainbed") / "preparing" / "recipe_files").iterdir()
    found = (file for file in files if file.name.endswith(".toml"))
    return {file.name.removesuffix(".toml"): tomllib.loads(file.read_text("utf-8")) for file in found}
