import pickle
import re

import pytest

from fsod_deploy import FsodError
from fsod_deploy.training.planning.job import resolve_recipe
from fsod_deploy.training.settings import make_recipe
from tests.support import ROOT

CLEAN = "model: owlvit-b32\nlearning_rate: 0.001\nsize: 640x480\ntrain: [classifier, box]\n"


def read(tmp_path, content, **flags):
    (tmp_path / "recipe.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve_recipe(tmp_path / "recipe.yaml", flags)


def test_flags_override_the_file_which_overrides_the_models_defaults(tmp_path):
    recipe = read(tmp_path, "model: owlvit-b32\nsteps: 5\nbatch_size: 3\n", steps=7, batch_size=None)
    assert (recipe.steps, recipe.batch_size, recipe.teacher_threshold) == (7, 3, 0.1)


def test_detics_defaults_are_the_papers_after_label_completion():
    recipe = make_recipe({})
    assert (recipe.model, recipe.parts, recipe.negatives) == ("detic-swin-b", ("projection", "box"), "completed")
    assert (recipe.teachers, recipe.teacher_threshold, recipe.mask) == (("zero-shot",), 0.2, "image")
    assert make_recipe({"classifier": "cosine"}).parts == ("classifier", "box")
    assert len(make_recipe({"weights": "imagenet"}).parts) == 6


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.001", "1e-3").replace("learning_rate", "learning-rate"),
        CLEAN.replace("640x480", "640 X 480").replace("[classifier, box]", "classifier, box"),
        CLEAN.replace("640x480", "[640, 480]") + "shots:\n",
    ],
)
def test_a_recipe_as_people_save_and_type_it_reads_as_a_clean_one(tmp_path, content):
    assert read(tmp_path, content).model_dump() == read(tmp_path, CLEAN).model_dump()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("learning_rat: 1", "'learning_rat' is not a recipe key. Did you mean 'learning_rate'"),
        ("steps: 1\nsteps: 2", "line 2: found duplicate key"),
        ("steps:100", "with a space after the colon"),
        ("prompts:\n\tfish: cod", "indented with spaces"),
        ("steps: -1", "steps is '-1'"),
        ("learning_rate: 0,001", "learning_rate is '0,001'"),
        ("learning_rate: nan", "finite"),
        ("size: 640", "HEIGHTxWIDTH"),
        ("size: 99999x640", "from 32 to 4096"),
        ("model: owl", "choose from detic-swin-b"),
        ("model: owlvit-b32\ntrain: rpn", "owlvit-b32 has no part 'rpn'"),
        ("train: all, box", "no part 'all'"),
        ("tiles: 2x2", "tiles does not apply to detic-swin-b"),
        ("teacher_votes: 2", "only 1 teachers"),
        ("# caf\xe9".encode("cp1252"), "in UTF-8"),
        ("steps: !!int abc", "steps is 'abc'"),
        ("weights: &a [*a]", "weights is"),
        ("drop: " + "[" * 999, "nested hundreds"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, content, message):
    with pytest.raises(FsodError, match=re.escape(message)) as caught:
        read(tmp_path, content)
    assert "recipe.yaml" in str(caught.value)


def test_paths_start_from_the_recipes_folder_and_class_names_stay_text(tmp_path):
    recipe = read(tmp_path, "val: v.json\nteachers: [naive, hf:a/b, old]\nprompts:\n  no: a sign\n  7: [seven]\n")
    assert (recipe.val, recipe.teachers) == (str(tmp_path / "v.json"), ("naive", "hf:a/b", str(tmp_path / "old")))
    assert recipe.prompts == {"no": ("a sign",), "7": ("seven",)}


def test_the_manual_explains_every_key():
    manual = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    assert [key for key in make_recipe({}).to_json() if f"`{key}`" not in manual] == []


def test_names_that_look_like_numbers_or_dates_are_kept_as_typed(tmp_path):
    recipe = read(tmp_path, "rename: {bolt: 0603, 1.10: 2024-13-45}\ndrop: 5\nhflip: no\nval: ~nobody9/x\n")
    assert (recipe.rename, recipe.drop, recipe.hflip) == ({"bolt": "0603", "1.10": "2024-13-45"}, ("5",), False)


@pytest.mark.parametrize(
    "content", ["rename:", "rename:\n  # a: b\nsteps: 5", "rename: {}", "rename: []", "rename: Null"]
)
def test_an_empty_rename_is_no_renaming(tmp_path, content):
    assert read(tmp_path, content).rename == {}


def nested_aliases(levels):
    lines = [f"k{level}: &k{level} [{', '.join([f'*k{level - 1}'] * 9)}]" for level in range(1, levels)]
    return "\n".join(["k0: &k0 [a, a, a, a, a, a, a, a, a]", *lines, f"drop: *k{levels - 1}"])


@pytest.mark.parametrize(
    "content",
    [
        nested_aliases(4),
        nested_aliases(9),
        "drop: [" + "[a], " * 500 + "]",
        "? " + "k" * 5000 + "\n: 1",
        "train: " + "k" * 5000,
    ],
    ids=["some aliases", "many aliases", "many faults", "a long key", "a long part"],
)
def test_an_error_stays_short(tmp_path, content):
    with pytest.raises(FsodError, match=r"recipe\.yaml") as caught:
        read(tmp_path, content)
    assert len(str(caught.value)) < 1000


def test_aliases_may_repeat_a_list(tmp_path):
    assert read(tmp_path, "prompts: {a: &both [x, y], b: *both}").prompts == {"a": ("x", "y"), "b": ("x", "y")}


def test_a_plan_fills_what_was_left_open_and_brings_its_own_defaults():
    recipe = make_recipe({"model": "owlvit-b32", "steps": 7, "tiles": "2x2"})
    adapted = recipe.over({"train": "adapters", "steps": 900})
    assert (adapted.steps, adapted.adapts, adapted.l2_sp, adapted.tiles) == (7, True, 0, (2, 2))
    assert adapted.with_frozen_trunk() == make_recipe({"model": "owlvit-b32", "tiles": "2x2"})
    replaced = recipe.as_student("detic-r18")
    assert (replaced.model, replaced.steps, replaced.tiles) == ("detic-r18", 7, (1, 1))
    assert pickle.loads(pickle.dumps(adapted)) == adapted


def test_a_students_weights_are_not_given_to_the_fallback():
    recipe = make_recipe({"search": True, "student": "student-r18", "student_weights": "copy", "fallback": "detic-r18"})
    assert [recipe.as_student(model).weights for model in (recipe.student, recipe.fallback)] == ["copy", "imagenet"]
