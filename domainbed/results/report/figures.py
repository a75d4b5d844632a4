"""The report's figures: those of one row on one dataset, then those that set rows side by side."""

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from domainbed.model_selection.base import BUILT_IN, Method, finite
from domainbed.results.report import canvas
from domainbed.results.report.canvas import COLOURS, FAINT, INK, MUTED, LegendEntry, Plot, colour, shortened
from domainbed.results.report.evidence import Confusion, Course, Curve, FirstTrial, Training
from domainbed.results.statistics import Estimate
from domainbed.results.sweep import Dataset

_MOST_LOSSES = 12
_LEAST_TICK_GAP = 0.22  # of an axis
_MOST_ROWS = 2 * len(COLOURS)  # solid lines, then dashed ones
_MOST_NAMED_CLASSES, _MOST_COUNTED_CLASSES = 20, 8


def titles(training: Training, dataset: Dataset) -> dict[int, str]:
    """Of the axes that show each test environment's first trial."""
    named = {
        env: f"{shortened(dataset.environments[env], 24)} · trial {trial.trial_seed}"
        for env, trial in sorted(training.first_trials.items())
    }
    are_distinct = len(set(named.values())) == len(named)  # shortening may make two names one
    return named if are_distinct else {env: f"environment {env}" for env in named}


def draw(training: Training, dataset: Dataset, methods: Sequence[Method]) -> list[Plot]:
    """Those figures that the records have something for."""
    trials = {title: training.first_trials[env] for env, title in titles(training, dataset).items()}
    featured = {title: trial.featured for title, trial in trials.items() if trial.featured}
    chosen_by = training.featured.KEY
    plots = [
        _learning_curves(trials, methods, chosen_by),
        _losses(training, dataset),
        _omega({title: course for title, course in featured.items() if course.omega}),
        _ads_objective({title: course for title, course in featured.items() if course.ads_objective}),
        _hyperparameters(training, dataset, on_target=False),
        _hyperparameters(training, dataset, on_target=True),
        _confusions({title: t.confusion for title, t in trials.items() if t.confusion}, dataset, chosen_by),
    ]
    return [plot for plot in plots if plot]


def _learning_curves(trials: dict[str, FirstTrial], methods: Sequence[Method], chosen_by: str) -> Plot:
    figure, grid = canvas.small_multiples(list(trials), "accuracy (%)", height=1.95)
    legend = {0: LegendEntry("━", INK, "target"), 1: LegendEntry("┅", MUTED, "source validation")}
    for axes, trial in zip(grid, trials.values()):
        shown = []
        for course in trial.courses.values():
            lines: list[tuple[Sequence[float], dict[str, Any]]] = [(course.target, {"color": FAINT})]
            if course is trial.featured:
                lines = [
                    (course.target, {"color": INK, "zorder": 3}),
                    (course.source, {"color": MUTED, "ls": ":"}),
                ]
            else:
                legend[2] = LegendEntry("━", FAINT, "target, in a run that another method chose")
            for values, style in lines:
                axes.plot(course.steps, 100 * np.asarray(values), linewidth=1.3, **style)
                shown += [100 * value for value in values[1:]]  # the untrained start would flatten the rest
        for place, method in enumerate(methods):
            choice = trial.choices.get(method)
            if choice and choice.step is not None and choice.test_acc is not None:
                index = _mark(method.KEY)
                glyph, marker = list(canvas.MARKERS.items())[index]
                # Hollow and of different sizes, since methods often agree.
                size = max(12.5 - 1.4 * index, 5.5)
                outline: dict[str, Any] = {"mec": colour(index), "mfc": "none", "mew": 1.4, "clip_on": False}
                axes.plot(choice.step, 100 * choice.test_acc, marker, ms=size, zorder=4, **outline)
                legend[3 + place] = LegendEntry(glyph, colour(index), method.KEY)
                shown.append(100 * choice.test_acc)
        canvas.fit_heights(axes, shown)
        axes.set_xlabel("step")
    caption = (
        f"The run that {chosen_by} chose for each test environment. Marks show each method's checkpoint. "
        "The axis fits the later checkpoints, so the first, at step 0, may lie outside it."
    )
    return Plot("learning", "Learning curves", caption, [legend[key] for key in sorted(legend)], figure)


def _mark(key: str) -> int:
    """The same in every report, whichever other methods it shows."""
    if key in BUILT_IN:
        return list(BUILT_IN).index(key)
    return len(BUILT_IN) + zlib.crc32(key.encode()) % (len(canvas.MARKERS) - len(BUILT_IN))


def _losses(training: Training, dataset: Dataset) -> Plot | None:
    courses = {env: trial.featured for env, trial in sorted(training.first_trials.items()) if trial.featured}
    names = sorted(
        {name for course in courses.values() for name in course.losses if _moves(course.losses[name])},
        key=lambda n: (n != "loss", n),
    )
    if not names:
        return None
    figure, grid = canvas.small_multiples(
        [shortened(name, 30) for name in names[:_MOST_LOSSES]], "value", 1.35
    )
    for axes, name in zip(grid, names):
        logged = {
            env: np.asarray(course.losses[name]) for env, course in courses.items() if name in course.losses
        }
        for env, values in logged.items():
            axes.plot(courses[env].steps, values, color=colour(env), linewidth=1.2)
        everything = np.concatenate(list(logged.values()))
        if 0 < 30 * np.nanmin(everything) < np.nanmax(everything):
            axes.set_yscale("log")
            axes.yaxis.set(
                major_formatter=FuncFormatter(lambda value, _: f"{value:g}"), minor_locator=NullLocator()
            )
        axes.set_xlabel("step")
    legend = [LegendEntry("━", colour(env), dataset.environments[env]) for env in courses]
    caption = "What the algorithm logged in the same runs, averaged between checkpoints, by test environment."
    if names[_MOST_LOSSES:]:
        caption += f" Not drawn: {', '.join(names[_MOST_LOSSES:])}."
    return Plot("losses", "Logged losses", caption, legend, figure)


def _moves(series: Sequence[float]) -> bool:
    return len({value for value in series if not math.isnan(value)}) > 1


def _omega(courses: dict[str, Course]) -> Plot | None:
    if not courses:
        return None
    names = sorted({name for course in courses.values() for name in course.omega})
    figure, grid = canvas.small_multiples(list(courses), "weight ω", height=1.15)
    for axes, course in zip(grid, courses.values()):
        colours = [colour(names.index(name)) for name in course.omega]
        layers = np.nan_to_num(np.array(list(course.omega.values())))
        # A record holds the mean since the one before it.
        axes.stackplot(course.steps, layers, colors=colours, step="pre", alpha=0.85, linewidth=0)
        axes.set(ylim=(0, 1), xlabel="step")
    legend = [LegendEntry("■", colour(index), name) for index, name in enumerate(names)]
    caption = "The share of each objective in the featurizer's step, averaged between checkpoints, in the same runs."
    return Plot("omega", "Pareto weights ω", caption, legend, figure)


def _ads_objective(courses: dict[str, Course]) -> Plot | None:
    if not courses:
        return None
    figure, grid = canvas.small_multiples(list(courses), "objective", height=1.15)
    for axes, course in zip(grid, courses.values()):
        axes.plot(course.steps, np.asarray(course.ads_objective), color=colour(0), linewidth=1.3)
        axes.set_xlabel("step")
    caption = "How hard the hardest split of the training data is, in the same runs."
    return Plot("ads", "ADS split objective", caption, [], figure)


def _hyperparameters(training: Training, dataset: Dataset, on_target: bool) -> Plot | None:
    """Two figures, since only one may guide a search, and validation varies far less than the target."""
    runs = [
        (point, 100 * accuracy)
        for point in training.points
        if (accuracy := point.target if on_target else point.validation) is not None
    ]
    names = sorted({name for point, _ in runs for name in point.hparams})
    shown = {name: [run for run in runs if _has_effect(name, run[0].hparams, dataset)] for name in names}
    varied = [name for name in names if len({repr(point.hparams[name]) for point, _ in shown[name]}) > 1]
    if not varied:
        return None
    kind, glyph = ("target", "●") if on_target else ("validation", "△")
    figure, grid = canvas.small_multiples(
        [shortened(n, 32) for n in varied], f"{kind} accuracy (%)", 1.35, below=0.3
    )
    envs = sorted({point.test_env for point, _ in runs})
    style: dict[str, Any] = canvas.GLYPHS[glyph] | {"ms": 4.5, "mew": 0 if on_target else 0.9, "alpha": 0.75}
    for axes, name in zip(grid, varied):
        points, accuracies = zip(*shown[name])
        places = np.array([_lay_out(axes, [point.hparams[name] for point in points]), accuracies])
        for env in envs:
            own = [point.test_env == env for point in points]
            axes.plot(*places[:, own], color=colour(env), **style)
    caption = f"A mark for each run that counts, at the checkpoint that {training.featured.KEY} picks in it. "
    if on_target:
        caption += "This is hindsight: settings read off it are tuned on the target."
    else:
        caption += "It reads only the sources' held-out examples. Colours are test environments."
    legend = [LegendEntry(glyph, colour(env), dataset.environments[env]) for env in envs]
    title = f"{kind.capitalize()} accuracy against each searched hyperparameter"
    return Plot("hparams" if on_target else "hparams_validation", title, caption, legend, figure)


def _has_effect(name: str, hparams: Mapping[str, Any], dataset: Dataset) -> bool:
    """As in DomainBed, every run draws a ResNet's and a ViT's dropout, whatever its network is."""
    if name not in hparams or not name.startswith(("resnet_", "vit_")):
        return name in hparams
    if network := hparams.get("network"):
        return network == ("DinoV2" if name.startswith("vit_") else "ResNet")
    if name.startswith("vit_"):
        return dataset.has_photographs and bool(hparams.get("vit"))
    return bool(hparams.get("backbone")) or (dataset.has_photographs and not hparams.get("vit"))


def _lay_out(axes: Axes, values: list[Any]) -> list[float]:
    """Set up a linear, logarithmic or categorical x axis, and return the values' places on it."""
    if any(isinstance(value, bool) or finite(value) is None for value in values):
        labels = [value if isinstance(value, str) else json.dumps(value) for value in values]
        kinds = sorted(set(labels))
        axes.set_xticks(range(len(kinds)), [shortened(kind, max(4, 30 // len(kinds))) for kind in kinds])
        axes.set_xlim(-0.5, len(kinds) - 0.5)
        return [kinds.index(label) for label in labels]
    positive = [value for value in values if value > 0]
    if min(values) < 0 or not _suits_log_axis(positive):
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        return values
    low, high = min(positive), max(positive)
    axes.set_xscale("log")
    decades = [
        tick for tick in LogLocator(numticks=5).tick_values(low, high) if low / 1.5 <= tick <= high * 1.5
    ]
    grid = set(positive) if _gaps(np.log(positive)).min() > _LEAST_TICK_GAP else None
    ticks = {tick: f"{tick:.3g}" for tick in grid or (decades if decades[1:] else (low, high))}
    # A default of 0 among log-uniform draws gets a place of its own at the left.
    zero = low / (high / low) ** 0.3
    if 0 in values:
        ticks[zero] = "0"
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.xaxis.set_minor_locator(NullLocator())
    return [value or zero for value in values]


def _suits_log_axis(positive: Sequence[float]) -> bool:
    """Whether they span a wide range, or lie more evenly on it, as a grid of 16, 32 and 64 does."""
    ratio = max(positive, default=0) / min(positive, default=1)
    return ratio >= 20 or (ratio >= 4 and _gaps(np.log(positive)).max() < _gaps(positive).max())


def _gaps(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Between neighbours, as shares of the whole range."""
    return np.diff(np.unique(values)) / np.ptp(values)


def _confusions(confusions: dict[str, Confusion], dataset: Dataset, chosen_by: str) -> Plot | None:
    if not confusions:
        return None
    seen = 1 + max(max(true, predicted) for triples in confusions.values() for true, predicted, _ in triples)
    size = max(seen, len(dataset.class_names))
    named = size == len(dataset.class_names) <= _MOST_NAMED_CLASSES
    figure, grid = canvas.small_multiples(list(confusions), "true class", 1.95, left=1.55 if named else 0.62)
    for axes, triples in zip(grid, confusions.values()):
        counts = np.zeros((size, size))
        true, predicted, count = np.array(triples).T
        counts[true, predicted] = count
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
        axes.grid(False)
        axes.set_xlabel("predicted class")
        axes.tick_params(length=0, labelsize=8 if size <= 12 else 7)
        numbered = range(0, size, math.ceil(size / 10))
        axes.set(xticks=numbered, yticks=numbered)
        if named and axes.get_ylabel():
            axes.set_yticks(
                range(size), [f"{shortened(n, 22)} · {i}" for i, n in enumerate(dataset.class_names)]
            )
        for row, column, number in triples if size <= _MOST_COUNTED_CLASSES else ():
            ink = "white" if shares[row, column] > 0.55 else INK
            axes.text(column, row, str(number), color=ink, ha="center", va="center", fontsize=7.5)
    caption = (
        f"The model that {chosen_by} chose, on its test environment. Shade is the share of the true class."
    )
    return Plot("confusion", "Confusion", caption, [], figure)


def curves(trainings: Mapping[str, Training], dataset: Dataset) -> Plot | None:
    shown = dict(list(trainings.items())[:_MOST_ROWS])
    envs = sorted({env for training in shown.values() for env in training.curves})
    if len(shown) < 2 or not envs:
        return None
    figure, grid = canvas.small_multiples(
        [shortened(dataset.environments[env], 30) for env in envs], "target accuracy (%)", 1.95
    )
    legend = [
        LegendEntry("━" if index < len(COLOURS) else "╍", colour(index), label)
        for index, label in enumerate(shown)
    ]
    for axes, env in zip(grid, envs):
        heights = []
        for entry, training in zip(legend, shown.values()):
            steps, accuracies = mean_curve(training.curves.get(env, ()))
            axes.plot(
                steps,
                100 * np.array(accuracies),
                color=entry.colour,
                linewidth=1.3,
                **canvas.GLYPHS[entry.glyph],
            )
            heights += [100 * value for value in accuracies[1:] or accuracies]
        canvas.fit_heights(axes, heights)
        axes.set_xlabel("step")
    chosen_by = " or ".join(dict.fromkeys(training.featured.KEY for training in shown.values()))
    caption = (
        f"The runs that {chosen_by} chose, averaged over trials. The axis fits the checkpoints after step 0."
    )
    if len(shown) < len(trainings):
        caption += f" These are the first {len(shown)} rows; --algorithms picks others."
    return Plot("curves", "Target accuracy during training", caption, legend, figure)


def mean_curve(trials: Sequence[Curve]) -> tuple[list[float], list[float]]:
    """Only at the steps that all have, or the mean would jump where a trial ends."""
    known = [{step: value for step, value in zip(*curve) if not math.isnan(value)} for curve in trials]
    steps = sorted(step for step in known[0] if all(step in other for other in known)) if known else []
    return steps, [sum(trial[step] for trial in known) / len(known) for step in steps]


def differences(
    found: Mapping[Method, Mapping[str, Estimate]], order: Sequence[str], baseline: str
) -> Plot | None:
    """The page draws these within its tables, so this is only for --figures."""
    labels = [label for label in order if any(label in gains for gains in found.values())]
    if not labels:
        return None
    names = [shortened(label, 40) for label in labels]
    figure, grid = canvas.small_multiples(
        [shortened(method.KEY, 30) for method in found],
        "",
        0.3 + 0.22 * len(labels),
        0.3 + 0.07 * max(map(len, names)),
    )
    for index, (axes, gains) in enumerate(zip(grid, found.values())):
        axes.axvline(0, color=FAINT, linewidth=1)
        for place, label in enumerate(labels):
            if gain := gains.get(label):
                axes.plot(
                    100 * np.array(gain.interval or (np.nan,) * 2),
                    [place] * 2,
                    color=colour(0),
                    linewidth=1.5,
                )
                axes.plot(100 * gain.mean, place, "o", color=INK, markersize=4.5)
        axes.set_yticks(range(len(labels)), names if index % canvas.COLUMNS == 0 else [""] * len(labels))
        axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=f"points over {shortened(baseline, 24)}")
        if index:
            axes.sharex(grid[0])
    grid[0].autoscale(axis="x")
    return Plot("differences", "Paired differences", "", [], figure)
