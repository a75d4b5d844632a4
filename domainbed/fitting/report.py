"""What `fit` says of a model, in the terminal and on a page. Both are made from its description alone."""

from collections.abc import Iterator, Mapping
from typing import Any

from domainbed.catalog import METRICS
from domainbed.features import backbone_lines
from domainbed.results.escaping import printable

_MOST_LISTED = 3


def summary_lines(description: Mapping[str, Any]) -> Iterator[str]:
    made, found = description["fit"], description["estimate"]
    metric = METRICS[made["metric"]]
    members = [f"{each['members']} × {each['name']}" for each in made["recipes"] if each["members"]]
    dataset = description["dataset"] + " (simulated)" * description["simulated"]
    but = " but its test environments" * bool(made["test_accuracies"])
    yield f"The model is {' + '.join(members)}, trained on all of {dataset}{but}."
    yield from map(printable, backbone_lines(description))
    if found:
        yield from map(printable, _estimate_lines(found, metric))
    if rule := _decision_rule(description):
        yield printable(rule)
    for name, accuracy in made["test_accuracies"].items():
        score = made["test_scores"].get(name)
        also = f", and {metric}: {score:.1%}" if score is not None and made["metric"] != "accuracy" else ""
        yield printable(f"Accuracy on the test environment {name}: {accuracy:.1%}{also}")


def _estimate_lines(found: Mapping[str, Any], metric: str) -> Iterator[str]:
    interval = " (95% interval {:.1%} to {:.1%})".format(*found["interval"]) if found["interval"] else ""
    yield f"Expected {metric} on a new domain: {found['score']:.1%}{interval}"
    baseline, regression = found["baseline"], found["logistic_regression"]
    also = "" if regression is None else f", and a logistic regression {regression:.1%}"
    yield f"Baseline: always answering {baseline['class']} scores {baseline['score']:.1%}{also}"
    if not found["beats_baseline"]:
        yield "This model is NO BETTER than always giving that answer on a new domain: do not rely on it."
    elif found["may_be_chance"]:
        yield "The interval reaches down to that constant answer's score, so the model's lead may be chance."
    subjects = found["by_subject"].values()
    yield (
        f"Over {len(subjects)} held-out {_noun(found)}s, accuracy is {min(subjects):.1%} to {max(subjects):.1%}, "
        f"standard deviation {100 * found['subject_deviation']:.1f} points"
    )
    yield f"Macro-F1 of all held-out examples: {found['macro_f1']:.1%}"
    seen = {name: each for name, each in found["by_class"].items() if each["examples"]}
    for name in sorted(seen, key=lambda name: seen[name]["recall"])[:_MOST_LISTED]:
        precision = "never named" if (share := seen[name]["precision"]) is None else f"precision {share:.1%}"
        yield f"Class {name}: recall {seen[name]['recall']:.1%}, {precision}"
    for each in found["confusions"][: _MOST_LISTED * (len(seen) > 2)]:
        yield f"Confused: {each['share']:.1%} of {each['true']} taken for {each['predicted']}"


def _decision_rule(description: Mapping[str, Any]) -> str | None:
    if not (weights := description["decision"]):
        return None
    names, recall = description["class_names"], description["fit"]["recall"]
    aim = f"to find {recall['share']:.0%} of {recall['class']}" if recall else "for this metric"
    if len(names) == 2:
        at = names.index(recall["class"]) if recall else weights.index(max(weights))
        return f"It answers {names[at]} from a probability of {weights[1 - at] / sum(weights):.2g}, {aim}."
    favoured = sorted(zip(weights, names), reverse=True)[:_MOST_LISTED]
    listed = ", ".join(f"{name} × {weight:.3g}" for weight, name in favoured)
    return f"Before it answers, it weighs the probabilities, {aim}. The largest weights: {listed}."


def page(description: Mapping[str, Any], model_name: str) -> str:
    from domainbed.results.report.page import page_environment  # which imports matplotlib

    found = description["estimate"]
    template = page_environment().get_template("fit.html.jinja")
    return template.render(
        about=description,
        made=description["fit"],
        found=found,
        metric=METRICS[description["fit"]["metric"]],
        rule=_decision_rule(description),
        noun=found and _noun(found),
        model_name=model_name,
    )


def _noun(found: Mapping[str, Any]) -> str:
    return "domain" if found["by_subject"].keys() == found["by_domain"].keys() else "subject"
