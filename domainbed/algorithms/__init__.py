"""The algorithms. Subclassing `Algorithm`, or any class here, adds one."""

from domainbed import catalog as _catalog
from domainbed.algorithms._utils import lookup as _lookup
from domainbed.algorithms._utils.lookup import algorithm_names as algorithm_names
from domainbed.algorithms._utils.lookup import get_algorithm_class
from domainbed.algorithms._utils.lookup import stored_algorithm_class as stored_algorithm_class
from domainbed.algorithms._utils.lookup import stored_name as stored_name
from domainbed.algorithms._utils.training_batch import TrainingBatch
from domainbed.algorithms.adrmx import ADRMX
from domainbed.algorithms.ads import ADS
from domainbed.algorithms.and_mask import ANDMask, SANDMask
from domainbed.algorithms.arm import ARM
from domainbed.algorithms.base import Algorithm
from domainbed.algorithms.cad import CAD, AbstractCAD, CondCAD
from domainbed.algorithms.causirl import AbstractCausIRL, CausIRL_CORAL, CausIRL_MMD
from domainbed.algorithms.classical import GradientBoosting as GradientBoosting
from domainbed.algorithms.classical import LogisticRegression as LogisticRegression
from domainbed.algorithms.classical import SummaryTrees
from domainbed.algorithms.dann import CDANN, DANN, AbstractDANN
from domainbed.algorithms.dann_grl import DANN_GRL
from domainbed.algorithms.ddlearn import DDLearn as DDLearn
from domainbed.algorithms.diversify import DIVERSIFY as DIVERSIFY
from domainbed.algorithms.eqrm import EQRM
from domainbed.algorithms.erm import ERM
from domainbed.algorithms.erm_plus_plus import ERMPlusPlus
from domainbed.algorithms.fish import Fish
from domainbed.algorithms.fishr import Fishr
from domainbed.algorithms.fixed import FIXED as FIXED
from domainbed.algorithms.gile import GILE
from domainbed.algorithms.group_dro import GroupDRO
from domainbed.algorithms.iga import IGA
from domainbed.algorithms.information_bottleneck import IB_ERM, IB_IRM
from domainbed.algorithms.irm import IRM
from domainbed.algorithms.lag import LAG as LAG
from domainbed.algorithms.miro import MIRO as MIRO
from domainbed.algorithms.mixstyle import MixStyle as MixStyle
from domainbed.algorithms.mixup import Mixup
from domainbed.algorithms.mldg import MLDG
from domainbed.algorithms.mmd import CORAL, MMD, AbstractMMD
from domainbed.algorithms.mtl import MTL
from domainbed.algorithms.pareto import ParetoADS, ParetoCORAL, ParetoDANN, ParetoERM, ParetoGuided
from domainbed.algorithms.pareto import guided_form as _guided_form
from domainbed.algorithms.rdm import RDM
from domainbed.algorithms.rsc import RSC
from domainbed.algorithms.sagm import SAGM as SAGM
from domainbed.algorithms.sagnet import SagNet
from domainbed.algorithms.sam import SAM as SAM
from domainbed.algorithms.sdmix import SDMix as SDMix
from domainbed.algorithms.selfreg import SelfReg
from domainbed.algorithms.spectral_decoupling import SD
from domainbed.algorithms.transfer import Transfer
from domainbed.algorithms.trm import TRM
from domainbed.algorithms.urm import URM
from domainbed.algorithms.vrex import VREx
from domainbed.algorithms.zero_shot import ZeroShot as ZeroShot

__all__ = [
    "ADRMX",
    "ADS",
    "ALGORITHMS",
    "ARM",
    "CAD",
    "CDANN",
    "CORAL",
    "DANN",
    "DANN_GRL",
    "EQRM",
    "ERM",
    "GILE",
    "IB_ERM",
    "IB_IRM",
    "IGA",
    "IRM",
    "MLDG",
    "MMD",
    "MTL",
    "RDM",
    "RSC",
    "SD",
    "TRM",
    "URM",
    "ANDMask",
    "AbstractCAD",
    "AbstractCausIRL",
    "AbstractDANN",
    "AbstractMMD",
    "Algorithm",
    "CausIRL_CORAL",
    "CausIRL_MMD",
    "CondCAD",
    "ERMPlusPlus",
    "Fish",
    "Fishr",
    "GroupDRO",
    "Mixup",
    "ParetoADS",
    "ParetoCAD",
    "ParetoCORAL",
    "ParetoCausIRL_CORAL",
    "ParetoCausIRL_MMD",
    "ParetoCondCAD",
    "ParetoDANN",
    "ParetoERM",
    "ParetoFishr",
    "ParetoGuided",
    "ParetoIB_ERM",
    "ParetoIB_IRM",
    "ParetoIGA",
    "ParetoIRM",
    "ParetoMMD",
    "ParetoRDM",
    "ParetoSD",
    "ParetoSelfReg",
    "ParetoVREx",
    "SANDMask",
    "SagNet",
    "SelfReg",
    "SummaryTrees",
    "TrainingBatch",
    "Transfer",
    "VREx",
    "get_algorithm_class",
]

ParetoVREx = _guided_form(VREx)
ParetoIRM = _guided_form(IRM)
ParetoIB_ERM = _guided_form(IB_ERM)
ParetoIB_IRM = _guided_form(IB_IRM)
ParetoSD = _guided_form(SD)
ParetoMMD = _guided_form(MMD)
ParetoCausIRL_CORAL = _guided_form(CausIRL_CORAL)
ParetoCausIRL_MMD = _guided_form(CausIRL_MMD)
ParetoRDM = _guided_form(RDM)
ParetoIGA = _guided_form(IGA)
ParetoFishr = _guided_form(Fishr)
ParetoSelfReg = _guided_form(SelfReg)
ParetoCAD = _guided_form(CAD)
ParetoCondCAD = _guided_form(CondCAD)

ALGORITHMS = list(_catalog.ALGORITHMS)


def __getattr__(name: str) -> type[Algorithm]:
    return _lookup.attribute(name)
