import huggingface_hub.constants
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from fsod_deploy.errors import FsodError
from fsod_deploy.models.detic.text import encode_phrases

from . import standins


@pytest.fixture(autouse=True)
def no_local_file(monkeypatch):
    monkeypatch.delenv("FSOD_DEPLOY_CLIP", raising=False)


def test_a_local_encoder_matches_the_original(r18, monkeypatch):
    golden, before = standins.golden("text"), torch.get_rng_state()
    monkeypatch.setenv("FSOD_DEPLOY_CLIP", str(standins.checkpoint("clip_text")))
    assert_allclose(r18.encode_text(golden["names"].tolist()), golden["formula"], atol=1e-3)
    assert torch.equal(before, torch.get_rng_state())


def test_the_real_encoder_gives_the_published_vectors():
    golden = standins.golden("text")
    try:
        vectors = encode_phrases(golden["names"].tolist())
    except FsodError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip(str(error))
    official = torch.from_numpy(golden["official"].astype(np.float32))
    assert torch.cosine_similarity(torch.from_numpy(vectors), official).min() > 0.9999


def test_without_the_hub_the_message_gives_the_ways_out(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(FsodError, match=r"vit_base_patch32_clip_224\.openai.*FSOD_DEPLOY_CLIP.*--class-vectors"):
        encode_phrases(["fish"])


def test_a_missing_local_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("FSOD_DEPLOY_CLIP", str(tmp_path / "clip.bin"))
    with pytest.raises(FsodError, match=r"clip\.bin \(from FSOD_DEPLOY_CLIP\)"):
        encode_phrases(["fish"])
