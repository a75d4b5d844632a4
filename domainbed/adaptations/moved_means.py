"""The default adaptation. It changes no weight and takes no gradient."""

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed.adaptations.base import NO_LABEL, Adaptation
from domainbed.adaptations.model import AdaptableModel, NearestMeans
from domainbed.adaptations.sources import Sources
from domainbed.hparams import HParam

_SPREADING_ROUNDS, _LIFTING_ROUNDS, _GATHERING_ROUNDS = 20, 10, 5
_FEWEST_CLASSES = 4
_CAUTION = 0.2  # the share of their weight that the means keep, where nothing but guesses backs them
_NEIGHBOURS_SAY = 0.5  # of one at no distance, beside an example's own prediction
_SHARPENING = 2.5
_MOST_LIFT = 3.0  # of a class's log probability
# In examples. Guesses may be wrong together, so all those of one class count as no more than a few.
_LABEL_WORTH, _GUESS_WORTH, _ALL_GUESSES_WORTH = 2.0, 0.5, 3.0
_COMMON_SPREAD = 0.5  # of the shift that all classes share, beside each one's own
_HANDICAP = 0.07  # for each axis


class MovedMeans(Adaptation):
    """Moves each class's mean toward the new examples of it, and lets the nearest mean join in the prediction.

    An example without a label counts for the class that the model gives it and its neighbours. The sources' shares
    of the classes are assumed only where the predictions already come close to them.
    """

    NEEDS_SOURCES = True
    HPARAMS = {
        "means_weight": HParam(0.25, at_least=0),
        "means_neighbours": HParam(10, at_least=1),
        "means_usual_overlap": HParam(0.75, at_least=0, at_most=1),
    }

    def adapt(self, model: AdaptableModel, x: Tensor, y: Tensor) -> None:
        sources = model.sources
        assert sources
        logits, points = (each.cpu() for each in model.in_batches(model.locate, x))
        shares, labelled = sources.shares.cpu(), y.cpu() != NO_LABEL
        labels = F.one_hot(y.cpu().clamp(min=0), len(shares)).float()
        beliefs = torch.where(labelled[:, None], labels, logits.softmax(1))

        # Few classes match the sources' shares by chance, and a table's shares differ from site to site.
        can_tell = len(shares) >= _FEWEST_CLASSES and x.dim() > 2
        overlap = torch.minimum(beliefs.mean(0), shares).sum()
        is_usual = can_tell and overlap > self.hparams["means_usual_overlap"]
        worth = _LABEL_WORTH * labels
        if not labelled.all():
            guesses = _spread(beliefs, labelled, points, self.hparams["means_neighbours"])
            guesses = (_SHARPENING * (guesses + 1e-4).log()).softmax(1)
            guesses = (_lifted if is_usual else _gathered)(guesses, shares)[~labelled]
            worth[~labelled] = guesses / (1 / _GUESS_WORTH + guesses.sum(0) / _ALL_GUESSES_WORTH)

        seen = worth.sum(0)
        handicaps = _HANDICAP * points.shape[1] * seen / (1 + seen)
        weight = torch.tensor(self.hparams["means_weight"] * (1 if is_usual or labelled.any() else _CAUTION))
        model.correction = NearestMeans(_moved(sources, points, worth), handicaps, weight).to(x.device)


def _spread(beliefs: Tensor, labelled: Tensor, points: Tensor, neighbours: int) -> Tensor:
    """Label propagation (Zhu and Ghahramani, 2002), in which each example also holds to its own prediction."""
    count, axes = points.shape
    distances = torch.cdist(points, points).fill_diagonal_(torch.inf)
    distances, nearest = distances.topk(min(neighbours, count - 1), largest=False)
    ends = torch.stack([torch.arange(count).repeat_interleave(nearest.shape[1]), nearest.flatten()])
    says = _NEIGHBOURS_SAY * (-distances.flatten().square() / (2 * axes)).exp()
    ends, says = torch.cat([ends, ends.flip(0)], 1), says.repeat(2)
    graph = torch.sparse_coo_tensor(ends, says, (count, count), check_invariants=True).coalesce()
    total, spread = 1 + graph @ torch.ones(count, 1), beliefs
    for _ in range(_SPREADING_ROUNDS):
        spread = torch.where(labelled[:, None], beliefs, (beliefs + graph @ spread) / total)
    return spread


def _lifted(guesses: Tensor, shares: Tensor) -> Tensor:
    """Doubtful examples go to the classes that fall short of their share. Sure ones stay, as the lift is bounded."""
    lifts, lifted = torch.zeros_like(shares), guesses
    for _ in range(_LIFTING_ROUNDS):
        lifts = (lifts - (lifted.mean(0) / shares + 1e-6).log()).clamp(0, _MOST_LIFT)
        lifted = F.normalize(guesses * lifts.exp(), p=1, dim=1)
    return lifted


def _gathered(guesses: Tensor, shares: Tensor) -> Tensor:
    """Doubtful examples go to the classes that are common here, so that one activity is not split between two.

    It is the estimate of new shares by Saerens et al. (2002), at half strength.
    """
    gathered = guesses
    for _ in range(_GATHERING_ROUNDS):
        gathered = F.normalize(guesses * (gathered.mean(0) / shares).clamp(1e-4, 9).sqrt(), p=1, dim=1)
    return gathered


def _moved(sources: Sources, points: Tensor, worth: Tensor) -> Tensor:
    """The posterior means, if a new subject shifts all classes alike and then each by itself."""
    means, spread, seen = sources.means.cpu(), sources.spread.cpu(), worth.sum(0)[:, None]
    pulls, inertia = worth.T @ points - seen * means, 1 + spread * seen
    common = (pulls / inertia).sum(0) / ((seen / inertia).sum(0) + 1 / (_COMMON_SPREAD * spread))
    return means + common + spread * (pulls - seen * common) / inertia
