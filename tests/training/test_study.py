import csv
import json
import shutil

import pytest
from fsod_deploy.cli import main
from PIL import Image

from fsod_deploy.data.synthetic.workbench import draw_workbench
from fsod_deploy.evaluation.metrics import Metrics
from fsod_deploy.evaluation.study_tables import Result, StudyResults
from fsod_deploy.training.studies import METHODS
from tests.support import run_cli


@pytest.fixture
def study(workbench, tiny_owl, tmp_path):
    (tmp_path / "quick.yaml").write_text("folds: 0\nsteps: 2\n")
    data = workbench, workbench.with_name("test.json"), "--out", tmp_path / "study", "--shots", 2, "--seeds", 2
    model = "--model", "owlvit-b32", "--weights", tiny_owl, "--config", tmp_path / "quick.yaml"
    return lambda *flags: run_cli("study", *data, *model, *flags)


def test_a_study_writes_its_tables_and_goes_on_where_it_stopped(study, tmp_path):
    first = json.loads(study("--negatives", "naive,true-negatives", "--json").stdout)
    assert [(row["method"], row["seeds"]) for row in first["summary"]] == [
        ("zero-shot", 1),
        ("naive", 2),
        ("true-negatives", 2),
    ]
    out = tmp_path / "study"
    with (out / "results.csv").open() as file:
        assert [float(row["ap"]) for row in csv.DictReader(file)] == [row["ap"] for row in first["summary"]]
    assert Image.open(out / "results.png").width > 500

    shutil.rmtree(out / "runs" / "naive-2shots-seed1")
    again = study("--negatives", "naive,true-negatives", "--json")
    assert (again.stderr.count(": training"), again.stderr.count("done before")) == (1, 4)
    assert json.loads(again.stdout) == first
    assert "a study with other settings" in study("--steps", 3).stderr


def test_the_best_split_is_chosen_on_validation_data(study, workbench, tmp_path):
    assert "Give --val" in study("--best-split").stderr
    assert "--val is the test set" in study("--best-split", "--val", workbench.with_name("test.json")).stderr
    validation = draw_workbench(tmp_path / "val", "val", 3, seed=2)
    assert "pseudo-best-of-2" in study("--negatives", "pseudo", "--best-split", "--val", validation).stdout

    def read(run, name):
        return json.loads((tmp_path / "study" / "runs" / run / name).read_text())

    def boxes(run, category):
        return sorted(box["bbox"] for box in read(run, "split.json")["annotations"] if box["category_id"] == category)

    for category, name in enumerate(["hex nut", "washer", "bolt"], 1):
        runs = [f"pseudo-2shots-seed{seed}" for seed in range(2)]
        best = max(runs, key=lambda run: read(run, "val.json")["metrics"]["per_class"][name])
        assert boxes("pseudo-best-of-2-2shots-seed0", category) == boxes(best, category)


def test_differences_are_paired_by_seed():
    aps = {("naive", 0): 10, ("naive", 1): 20, ("pseudo", 0): 11, ("pseudo", 1): 23}
    results = [
        Result(method, 5, seed, Metrics(ap, 2 * ap, 0, {}, {}, {"few": ap / 2}, {}, "coco", False, 1))
        for (method, seed), ap in aps.items()
    ]
    last = StudyResults(results, "naive").to_markdown().splitlines()[-1]
    assert last == "| 5 | pseudo | 2 | 17.00 ± 8.49 | +2.00 ± 1.41 | 34.00 | 8.50 |"


def test_a_mistake_does_not_block_the_folder_and_tfa_trains_its_classifier(study, tmp_path):
    assert "The teacher 'zeroshot'" in study("--teacher", "zeroshot").stderr
    assert "multiples of 32" in study("--size", "100x100").stderr
    assert study("--negatives", "tfa-linear", "--train", "box").exit_code == 0
    metrics = json.loads((tmp_path / "study" / "runs" / "tfa-linear-2shots-seed0" / "metrics.json").read_text())
    assert metrics["trained"] == ["classifier", "box"]


def test_the_command_offers_every_method():
    (option,) = (one for one in main.get_command(None, "study").params if one.name == "negatives")
    assert set(option.help.removeprefix("Any of ").partition(".")[0].split(", ")) == set(METHODS)
