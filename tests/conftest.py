import os
from pathlib import Path

import datasets
import pytest
from helpers import make_model
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def datasets_cache(tmp_path_factory):
    """Keep what `datasets` caches, here and in subprocesses, out of the user's home."""
    folder = tmp_path_factory.mktemp("datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(folder))
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A saved tiny model with random weights."""
    folder = tmp_path_factory.mktemp("checkpoint")
    for part in make_model():
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("MSGEN_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MSGEN_DATA does not name a folder of COCO and GQA photos")
    return Path(folder).resolve()
