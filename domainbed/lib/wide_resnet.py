"""DomainBed's import path for the wide ResNet."""

from domainbed.networks.wide_resnet import Wide_ResNet

__all__ = ["Wide_ResNet"]
