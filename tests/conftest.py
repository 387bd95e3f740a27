import os
import tempfile

import pytest
import torch

os.environ["FRAMEJIT_STRICT"] = "1"
_cache_folder = tempfile.TemporaryDirectory(prefix="framejit-tests-")
os.environ["FRAMEJIT_CACHE_DIR"] = _cache_folder.name


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
