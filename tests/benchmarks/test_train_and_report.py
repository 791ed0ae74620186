import json

import pytest

from benchmarks import report, suite, train
from benchmarks.experiments import load_settings

TINY = ["steps=32", "n_envs=1", "model.n_epochs=1", "evaluation.episodes=1"]


def command(folder, *changes):
    options = [word for change in [*TINY, *changes] for word in ("--set", change)]
    return ["cartpole-novel", "--seeds", "1", "2", "--out", str(folder), *options]


@pytest.fixture
def seeds_run(monkeypatch):
    seeds, run = [], train.run
    monkeypatch.setattr(train, "run", lambda settings, seed: seeds.append(seed) or run(settings, seed))
    return seeds


@pytest.mark.slow
def test_interrupted_command_resumes_and_gives_the_same_results(tmp_path, monkeypatch, seeds_run):
    def interrupt(settings, seed, run=train.run):
        if seed == 2:
            raise KeyboardInterrupt
        return run(settings, seed)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(train, "run", interrupt)
        train.main(command(tmp_path / "resumed"))
    train.main(command(tmp_path / "resumed"))
    assert seeds_run == [1, 2]

    train.main(command(tmp_path / "whole"))
    for name in ("lstm-1.json", "lstm-2.json"):
        resumed, whole = (
            json.loads((tmp_path / run / "cartpole-novel" / name).read_text()) for run in ("resumed", "whole")
        )
        assert resumed | {"cpu_seconds": 0} == whole | {"cpu_seconds": 0}


@pytest.mark.parametrize(("change", "seeds"), [("model.gamma=0.5", [1, 2, 1, 2]), ('title="Poles"', [1, 2])])
@pytest.mark.slow
def test_a_changed_setting_trains_again_and_a_changed_title_does_not(tmp_path, seeds_run, change, seeds):
    train.main(command(tmp_path))
    train.main(command(tmp_path, change))
    assert seeds_run == seeds


def test_changed_settings_cannot_overwrite_published_results(capsys, monkeypatch):
    monkeypatch.setattr(train, "run", None)
    monkeypatch.chdir(train.RESULTS.parent)
    with pytest.raises(SystemExit):
        train.main(command("results"))
    assert "--set needs --out" in capsys.readouterr().err


def write_result(folder, task, variant, seed, score, **changes):
    (folder / task).mkdir(exist_ok=True)
    result = {"score": score, "seed": seed, "cpu_seconds": 7, "curve": [[10, 0], [20, score]]}
    settings = load_settings(task, variant) | changes
    (folder / task / f"{variant}-{seed}.json").write_text(json.dumps(result | {"settings": settings}))


def test_the_suite_trains_what_is_missing_and_then_draws_it(tmp_path, monkeypatch, capsys):
    trained = []

    def run(settings, seed):
        trained.append(seed)
        return {"score": 10 * seed, "seed": seed, "cpu_seconds": 1, "curve": [[1, 0], [2, seed]], "settings": settings}

    monkeypatch.setattr(train, "run", run)
    write_result(tmp_path, "hopper-ppo", "mlp", 2, 25)
    suite.main(["hopper", "--out", str(tmp_path)])
    assert trained == [1, 1, 2, 3, 3]
    assert "| mlp | **25.00** | 10.00, 25.00, 30.00 | 1,000k | 2,410 | yes |" in capsys.readouterr().out
    assert (tmp_path / "suite.png").exists()
    suite.main(["concentration|memory-s11", "--tuning", "--out", str(tmp_path)])
    assert trained[5:] == [100]
    assert not (tmp_path / "popgym-concentration").exists()


@pytest.fixture
def page(tmp_path):
    blocks = "<!-- results short: .*bptt -->\nold\n<!-- end -->\nBetween.\n<!-- results rest: memory/ -->\n<!-- end -->"
    (tmp_path / "page.md").write_text(f"Before.\n{blocks}\nAfter.\n")
    return tmp_path / "page.md"


@pytest.mark.slow
def test_report_puts_each_median_in_its_block_and_keeps_the_prose(tmp_path, page):
    for seed, score in enumerate([0.9, 0.1, 0.8], 1):
        write_result(tmp_path, "repeat-previous-easy", "lstm", seed, score)
    write_result(tmp_path, "repeat-previous-easy", "lstm-bptt-1", 4, -0.5)
    report.main(page, tmp_path)
    text = page.read_text()
    short, rest = text.split("Between.")
    assert short.startswith("Before.") and rest.endswith("After.\n") and "old" not in text
    assert "| lstm-bptt-1 | **-0.500** | -0.500 |" in short and "`repeat-previous-easy`" in short
    assert "| lstm | **0.800** | 0.900, 0.100, 0.800 | 80k |" in rest and "bptt" not in rest
    assert sorted(path.name for path in (tmp_path / "images").iterdir()) == ["rest.png", "short.png"]
    report.main(page, tmp_path)
    assert page.read_text() == text


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [("repeat-previous-easy", {"steps": 1}, "No current settings gave"), ("cartpole-novel", {}, "No block of page.md")],
)
def test_report_drops_no_result_in_silence(tmp_path, page, task, changes, message):
    write_result(tmp_path, task, "lstm", 1, 0.5, **changes)
    with pytest.raises(ValueError, match=message):
        report.main(page, tmp_path)
    assert "old" in page.read_text()
