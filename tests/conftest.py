import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never touch the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSOD_DEPLOY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_owl(tmp_path_factory):
    """A folder for `--model owlvit-b32 --weights`, with 6 x 6 patches."""
    from tests.models.owl.tiny import save_owl

    return save_owl(tmp_path_factory.mktemp("weights") / "owl", size=192, patch=32, layers=3)


@pytest.fixture(scope="session")
def workbench(tmp_path_factory):
    """Ten drawn images with all their labels, and four more as test.json beside them."""
    from fsod_deploy.data.synthetic.workbench import draw_workbench

    folder = tmp_path_factory.mktemp("workbench")
    draw_workbench(folder, "test", 4, seed=1)
    return draw_workbench(folder, "train", 10, seed=0)


@pytest.fixture(scope="session")
def train(tiny_owl, workbench, tmp_path_factory):
    """Fine-tune the tiny OWL for a few steps, by default into a new folder."""
    import fsod_deploy

    def train(out=None, data=workbench, **settings):
        quick = {"model": "owlvit-b32", "weights": tiny_owl, "shots": 4, "steps": 6, "folds": 0, "device": "cpu"}
        return fsod_deploy.finetune(data, out or tmp_path_factory.mktemp("runs") / "parts", **quick | settings)

    return train


@pytest.fixture(scope="session")
def tiny_run(train):
    """Shared, so tests must not change it."""
    return train()
