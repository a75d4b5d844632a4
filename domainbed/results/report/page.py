"""Putting the report together."""

import datetime
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jinja2
from tqdm import tqdm

from domainbed.errors import DomainBedError, suggestion
from domainbed.model_selection.averages import mean
from domainbed.model_selection.lookup import Method
from domainbed.results.collection import Collection, Options, Panel, collect
from domainbed.results.escaping import printable
from domainbed.results.gaps import explain_gaps
from domainbed.results.notes import explain
from domainbed.results.report import figures, summaries
from domainbed.results.report.canvas import Picture
from domainbed.results.report.evidence import Evidence, Training
from domainbed.results.sweep import Sweep
from domainbed.results.tables import Table, tables
from domainbed.version import __version__

_PROTOCOLS = {
    "iid": "The best mean accuracy on data held out from the training environments.",
    "leave_one_out": "The best mean accuracy on each training environment, in a run that held it out too.",
    "oracle": "The best accuracy on the test environment's out split, at the last step. It reads target "
    "labels, so it is not a domain generalization result.",
    "mixup": "The best accuracy on mixes of same-class examples from the training environments.",
    "adversarial": "The lowest loss on the hardest fifth of the data held out from the training environments.",
    "mixup_adversarial": "The lowest loss on the hardest fifth of the Mixup validation set.",
    "auto_lr": "The best validation accuracy at the end of train_autolr's first stage; the second is tested.",
}


@dataclass
class Sheet:
    """One dataset's part of the page, or the averages'."""

    panel: Panel | None
    columns: Sequence[str] = ()
    rows: dict[Method, list[summaries.Row]] = field(default_factory=dict)
    differences: dict[Method, Mapping[str, summaries.Estimate]] = field(default_factory=dict)
    quality: list[summaries.Quality] = field(default_factory=list)
    training: dict[str, tuple[Training, list[Picture]]] = field(default_factory=dict)


def render(sweep: Sweep, options: Options, baseline: str | None = None) -> str:
    """The page. `baseline` defaults to the first row, which is ERM if the sweep has it."""
    tested = sorted({run.algorithm for run in sweep.runs if run.test_envs})
    if baseline is not None and baseline not in tested:
        raise DomainBedError(
            f"--baseline {baseline} is not in this sweep, which has {', '.join(tested)}."
            + suggestion(baseline, tested)
        )
    evidence = Evidence(sweep, options.test_split)
    collection = collect(sweep, options, evidence.observe)
    baseline = baseline or next(iter(collection.algorithms), "")
    # A method without a single result is explained among the notes, and gets no tables of X.
    methods = [
        m for m in collection.methods if any((key, m) in evidence.hindsight for key, _ in evidence.training)
    ]
    sheets = _sheets(collection, methods, evidence, baseline) if methods else []
    states = Counter([*(run.state for run in sweep.runs), *sweep.unidentified.values()])
    template = _environment().get_template("report.html.jinja")
    return template.render(
        title=sweep.path.resolve().name,
        written=datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        version=__version__,
        collection=collection,
        states=states.most_common(),
        trials=len({run.trial_seed for run in sweep.runs}),
        draws=len({run.hparams_seed for run in sweep.runs}),
        simulated=sorted(name for name, dataset in sweep.datasets.items() if dataset.simulated),
        notes=_gaps_first(collection),
        protocols={method: _protocol(method) for method in methods},
        methods=methods,
        baseline=baseline,
        sheets=sheets,
    )


def _sheets(collection: Collection, methods: list[Method], evidence: Evidence, baseline: str) -> list[Sheet]:
    sheets: dict[Panel | None, Sheet] = {panel: Sheet(panel) for panel in collection.panels}
    if len(sheets) > 1:
        sheets[None] = Sheet(None)
    for method in methods:
        made: list[Table] = list(tables(collection, method))
        for sheet, table in zip(sheets.values(), made):
            sheet.columns = table.columns
            sheet.rows[method] = summaries.rows(table)
            sheet.differences[method] = summaries.differences([table] if table.panel else made[:-1], baseline)
            panels = [table.panel] if table.panel else collection.panels
            verdicts = [
                v for p in panels for v in evidence.hindsight.get(((p.dataset.name, p.held_out), method), ())
            ]
            if verdicts:
                sheet.quality.append(summaries.quality(method, verdicts))
    pairs = [(panel, algorithm) for panel in collection.panels for algorithm in collection.algorithms]
    for panel, algorithm in tqdm(pairs, desc="drawing", unit="algorithm", disable=None, leave=False):
        if training := evidence.training.get(((panel.dataset.name, panel.held_out), algorithm)):
            sheets[panel].training[algorithm] = training, figures.draw(training, panel.dataset, methods)
    return list(sheets.values())


def _gaps_first(collection: Collection) -> list[str]:
    gaps = set(map(printable, explain_gaps(collection)))
    return sorted(explain(collection), key=lambda note: note not in gaps)


def _protocol(method: Method) -> str:
    return _PROTOCOLS.get(method.KEY) or (method.__doc__ or "A plugin's method.").strip().partition("\n")[0]


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("domainbed.results.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        points=lambda value, sign="": f"{value:{sign}.1f}".replace("-", "−"),
        mean=mean,
        is_tie=summaries.is_tie,
        axis_reach=summaries.axis_reach,
    )
    return environment
