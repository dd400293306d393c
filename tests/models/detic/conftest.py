import pytest
import torch

from . import standins


@pytest.fixture(scope="package")
def loaded_r18():
    return standins.network("detic-r18")


@pytest.fixture
def r18(loaded_r18):
    """The stand-in ResNet-18 with everything trainable and no gradients. Tests leave its values alone."""
    loaded_r18.zero_grad()
    return loaded_r18.requires_grad_(True)


@pytest.fixture(scope="package")
def features(loaded_r18):
    """Its training features of the golden image."""
    with torch.no_grad():
        return loaded_r18.trunk.training_features(*standins.trunk_inputs(loaded_r18.canvas, standins.image()))
