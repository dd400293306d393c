"""Each Detic with stand-in weights, exported and served, against the original implementation's detections."""

import os
import sys

import pytest
from _common import ROOT

if __name__ == "__main__":
    os.environ["FSOD_DEPLOY_EVERY_DETIC"] = "1"
    sys.exit(pytest.main([str(ROOT / "tests" / "export" / "test_detic_served.py"), "-v"]))
