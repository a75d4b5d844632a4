"""The default adaptation without its parts, as controls."""

import torch

from domainbed.adaptations import MovedMeans
from domainbed.adaptations.model import NearestMeans


class UnmovedMeans(MovedMeans):
    """The sources' own class means join in the prediction. It reads no example of the target."""

    def adapt(self, model, x, y):
        means, weight = model.sources.means, torch.tensor(self.hparams["means_weight"])
        model.correction = NearestMeans(means.clone(), means.new_zeros(len(means)), weight).to(x.device)


class CautiousMeans(MovedMeans):
    """It never assumes that a subject does the classes as often as the sources did."""

    HPARAMS = {"means_usual_overlap": 1.0}
