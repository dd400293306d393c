"""The manual's commands and Python examples, run on drawn images with a tiny model.

What differs from a user's terminal: `finetune` gets that model and few steps, and the server takes free ports. The
examples that need the paper's datasets are only parsed. Docker's are not covered.
"""

import re
import runpy
import shlex
import shutil
import subprocess
from contextlib import ExitStack

import pytest
from fsod_deploy.cli import main

import fsod_deploy
from tests.runtime.videos import write_video
from tests.serving.support import free_server
from tests.support import ROOT, run_cli
from tests.training.support import small_detic

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def steps(page):
    """Each Python block, and each shell line that calls the product."""
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL):
        if language == "python":
            yield block
        lines = block.replace("\\\n", " ").splitlines()
        yield from (line for line in lines if line.startswith(("fsod-deploy ", "printf ", "curl ")))


@pytest.mark.parametrize("line", list(steps(ROOT / "docs" / "research.md")))
def test_the_papers_commands_parse(line):
    name, *arguments = shlex.split(line)[1:]
    assert main.get_command(None, name).make_context(name, arguments).params["out"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem != "research" and any(steps(page))], ids=lambda page: page.stem
)
def test_a_pages_examples_run(page, workbench, tiny_owl, tiny_dino, tiny_student, tiny_run, tmp_path, monkeypatch):
    shutil.copytree(workbench.parent, tmp_path, dirs_exist_ok=True)
    shutil.copytree(workbench.parent, tmp_path / "my-export")
    shutil.copytree(workbench.parent, tmp_path / "chess")
    shutil.copytree(workbench.parent / "images", tmp_path / "photos")
    shutil.copy(workbench, tmp_path / "labels.json")
    shutil.copy(tmp_path / "test.json", tmp_path / "checked.json")
    shutil.copy(tmp_path / "images" / "test-00.jpg", tmp_path / "photo.jpg")
    shutil.copy(tmp_path / "photo.jpg", tmp_path / "tank.jpg")
    write_video(tmp_path / "line.mp4", 6)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FSOD_DEPLOY_CACHE", str(tmp_path / "cache"))
    real, text = fsod_deploy.finetune, "\n".join(steps(page))

    def finetune(data, out, **given):
        small = (
            {"weights": tiny_owl, "steps": 2} if given.get("model") or given.get("config") else small_detic(tmp_path)
        )
        small |= {"crop_encoder": tiny_dino} | ({"steps": 0} if given.get("classes") else {})
        small |= tiny_student if given.get("config") else {}
        return real(data, out, **given | {key: value for key, value in small.items() if given.get(key) is None})

    monkeypatch.setattr(fsod_deploy, "finetune", finetune)
    if "finetune" not in text:
        shutil.copytree(tiny_run.path, tmp_path / "runs" / "parts")
    places = {"hf:google/owlvit-base-patch32": f"hf:{tiny_owl}"}
    with ExitStack() as stack:
        before = ["fsod-deploy export runs/parts --out repo", "fsod-deploy serve repo"]
        for step in before * ("localhost" in text and " serve " not in text) + list(steps(page)):
            for written, here in places.items():
                step = step.replace(written, here)
            if step.startswith("import"):
                exec(step, {})
            elif step.startswith(("printf", "curl")):
                assert re.search('"outputs"|"detections"', subprocess.check_output(["bash", "-c", step], text=True))
            elif (words := shlex.split(step, comments=True)[1:])[0] == "serve":
                server = stack.enter_context(free_server(words[1], live="--live" in words))
                places |= {"http://localhost:8000": server.http_url, "grpc://localhost:8001": server.grpc_url}
            else:
                # The last value of a flag counts. A latency gate would be a timed test, and the tiny model is poor.
                lenient = [word for flag in words if flag.startswith("--min-") for word in (flag, 0)]
                result = run_cli(*words, *(["--requests", 2, "--max-p99", 1e6] if words[0] == "benchmark" else lenient))
                assert result.exit_code == 0, f"{step}\n{result.stderr}"


def test_the_command_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "write_cli_docs.py"))
    assert script["PAGE"].read_text("utf-8") == script["render"](), "Run: python scripts/write_cli_docs.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
