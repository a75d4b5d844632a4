"""ADS that records how its search for the hardest split converges. Give it as --plugins."""

from domainbed.algorithms import ADS
from domainbed.guidance.hardest_split import hardest_split

STARTS, ITERATIONS = 2, 8


class TracedADS(ADS):
    """Whenever it splits, it records the objective after each iteration, from two first examples."""

    def update(self, minibatches, unlabeled=None):
        self.traced = {}
        return super().update(minibatches, unlabeled) | self.traced

    def _find_split(self, examples, groups):
        settings = self.hparams["ads_fraction"], self.hparams["ads_step"]
        self.traced = {
            f"start{start}_iteration{count}": hardest_split(
                examples, *settings, count, start, groups
            ).objective
            for start in range(STARTS)
            for count in range(1, ITERATIONS + 1)
        }
        return super()._find_split(examples, groups)
