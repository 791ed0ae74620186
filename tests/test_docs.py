"""The README, the manual and the examples run, at a small size."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_stateful.algorithms.base import StatefulAlgorithm
from sb3_stateful.algorithms.off_policy import OffPolicy
from sb3_stateful.training.archive import entries_of
from sb3_stateful.training.collector import Collector
from sb3_stateful.training.evaluations import SCORE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    matplotlib.use("agg")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
@pytest.mark.slow
def test_code_blocks_run(page, monkeypatch):
    def shortened(learn):
        def learn_until_an_update(model, total_timesteps, *args, **kwargs):
            if hasattr(model, "learning_starts"):
                model.learning_starts = min(model.learning_starts, 96)
            n_updates = model._n_updates
            total_timesteps = min(total_timesteps, 128) + kwargs.get("resume", 0) * model.num_timesteps
            assert learn(model, total_timesteps, *args, **kwargs)._n_updates > n_updates
            return model

        return learn_until_an_update

    for algorithm in (OnPolicyAlgorithm, OffPolicyAlgorithm, StatefulAlgorithm):
        monkeypatch.setattr(algorithm, "learn", shortened(algorithm.learn))
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        if "ale_py" in block:
            pytest.importorskip("ale_py")
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
@pytest.mark.slow
def test_an_example_ends_with_a_picture_and_a_number(example, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), "--steps", "256"])
    models = []

    def learn_early(learn, model, *args, **kwargs):
        model.learning_starts = 192
        models.append(model)
        return learn(model, *args, **kwargs)

    for algorithm in (OffPolicyAlgorithm, OffPolicy):
        monkeypatch.setattr(algorithm, "learn", lambda *args, f=algorithm.learn, **kw: learn_early(f, *args, **kw))
    runpy.run_path(str(example), run_name="__main__")
    assert all(model._n_updates for model in models)
    assert re.search(r"\d", capsys.readouterr().out.splitlines()[-1])
    assert [*tmp_path.glob("*.png"), *tmp_path.glob("*.gif")]


@pytest.mark.slow
def test_the_resumable_example_reaches_its_total_once_whenever_it_is_stopped(monkeypatch, capsys):
    """An exception stands in for a kill. `test_saving.py` kills processes while they write."""
    example, step, steps_left = str(ROOT / "examples/resume.py"), Collector.step, [0]
    monkeypatch.setattr(sys, "argv", [example, "--steps", "8000"])

    def step_or_stop(*args):
        steps_left[0] -= 1
        if steps_left[0] == 0:
            raise SystemExit
        return step(*args)

    monkeypatch.setattr(Collector, "step", step_or_stop)
    scores = []
    for steps_left[0] in (70, 130, 201):
        with pytest.raises(SystemExit):
            runpy.run_path(example, run_name="__main__")
        scores.append(entries_of("resume/best_model")[SCORE])
    for _ in range(2):
        runpy.run_path(example, run_name="__main__")
        assert "after 8,192 steps" in capsys.readouterr().out
    log = np.load("resume/evaluations.npz")
    assert log["timesteps"].tolist() == list(range(800, 8001, 800))
    assert entries_of("resume/best_model")[SCORE] == log["results"].mean(1).max() >= max(scores)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_ci_calls_the_readmes_test_command():
    (command,) = (line for block in blocks(PAGES[0], "sh") for line in block.splitlines() if "pytest" in line)
    assert command in (ROOT / ".ci/run").read_text().splitlines()


def test_the_api_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/make_api.py"
