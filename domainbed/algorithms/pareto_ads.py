"""Adversarial data splitting whose two terms are weighed by Pareto guidance. The combination is ours."""

from collections.abc import Sequence

from domainbed.algorithms.ads import ADS
from domainbed.algorithms.base import Metrics, Minibatches, Unlabeled
from domainbed.algorithms.gradients import gradients
from domainbed.algorithms.pareto_guide import GUIDE_HPARAMS, ParetoGuide
from domainbed.algorithms.steps import trainable
from domainbed.hparams import HParams


class ParetoADS(ADS):
    """ADS with the losses on its easy and hard sides weighed by the Pareto linear program."""

    HPARAMS = GUIDE_HPARAMS

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: HParams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._guide = ParetoGuide(self._sources)

    def update(self, minibatches: Minibatches, unlabeled: Unlabeled = None) -> Metrics:
        self._sources.observe(minibatches)
        rows = sum(len(y) for _, y in minibatches)
        solving = self._guide.begin_step(self, self.predict, self.featurizer, rows, self.hparams)
        losses, terms = self._two_terms(minibatches)
        shared = len(trainable(self.featurizer))  # the featurizer's parameters come first in the network's
        if solving:
            self._guide.solve({name: gradient[:shared] for name, gradient in terms.items()}, self.hparams)

        weights = self._guide.weights(list(terms))
        on_easy, on_hard = weights["easy"], weights["hard"]
        if self.hparams["pareto_anchor"]:
            on_easy, on_hard = 2 * on_easy + 1, 2 * on_hard
        steered = len(terms["easy"]) if self.hparams["pareto_heads"] == "weighted" else shared
        total = [
            on_easy * easy + on_hard * hard if position < steered else easy + hard
            for position, (easy, hard) in enumerate(zip(terms["easy"], terms["hard"]))
        ]
        if (optd_loss := self._guide.training_loss(self.predict, rows, self.hparams)) is not None:
            total = [
                part + extra for part, extra in zip(total, gradients(optd_loss, trainable(self.network)))
            ]
        return self._descend(total, losses) | self._guide.metrics(list(terms))
