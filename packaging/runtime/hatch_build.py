"""Builds fsod-deploy-runtime from the full package's sources and requirements."""

import re
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parent.parent
_FOLDER = "_fsod_deploy_runtime"
_LEFT_OUT = ("export", "models", "runs", "training")


class Requirements(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        full = tomllib.loads((_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        by_name = {re.split(r"[^\w.-]", line)[0]: line for line in full["dependencies"]}
        on_any_machine = by_name["onnxruntime"].partition(";")[0]  # the build with CUDA alone is 340 MB
        metadata["dependencies"] = [on_any_machine, *(by_name[name] for name in self.config["from-full"])]
        metadata["optional-dependencies"] = {
            extra: [by_name[name] for name in names] for extra, names in self.config["extras"].items()
        } | {"tensorrt": full["optional-dependencies"]["tensorrt"]}
        metadata.update({key: full[key] for key in ("license", "requires-python")})


class Sources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kept = [path for path in (_ROOT / "fsod_deploy").iterdir() if path.name not in (*_LEFT_OUT, "__pycache__")]
        places = {path: f"{_FOLDER}/{path.name}" for path in (*kept, _ROOT / "cli", *_HERE.glob("left_out/*.py"))}
        places[_HERE / "loader.py"] = "fsod_deploy.py"
        build_data["force_include"].update({str(path): place for path, place in places.items()})
        build_data["extra_metadata"][str(_ROOT / "LICENSE")] = "LICENSE"
