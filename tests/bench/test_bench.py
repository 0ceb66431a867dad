import json
from pathlib import Path

import pytest
import torch

import fmkernels as fm
from fmkernels import __main__ as self_check
from fmkernels.bench import accuracy, cases, couplings, jobs, report
from fmkernels.bench.__main__ import main
from fmkernels.bench.recipes import RECIPES
from fmkernels.bench.timing import memory_use
from fmkernels.bench.workload import OURS_COMPILED, Case

pytest.importorskip("diffusers")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", cases.WORKLOADS)
def test_every_workload_is_right_and_its_contestants_run(op, dtype, monkeypatch):
    monkeypatch.setattr(couplings, "DATA_POINTS", 100)
    monkeypatch.setattr(jobs, "TRAINING_STEPS", 1)
    monkeypatch.setattr(jobs, "FITTED_CALLS", 2)
    recipe = RECIPES.get(op.removeprefix("recipe-"))
    case = Case(
        op,
        (6, 4, 8, 2)[: len(recipe.shape) if recipe else 3],
        dtype,
        layout="contiguous" if recipe else "sliced",
    )
    workload = cases.WORKLOADS[op](case)
    workload.check(case)
    for name, run in workload.contestants.items():
        if name not in ("compiled", OURS_COMPILED):
            run()


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(fm, "euler_step", lambda x, v, dt: x + 1.01 * dt * v)
    with pytest.raises(AssertionError, match="not timed"):
        main(["--shapes", "9x9", "--ops", "euler", "--dtypes", "float32", "--no-compile"])


def test_measuring_saving_plotting_and_comparing(tmp_path, capsys):
    file, picture = str(tmp_path / "a.json"), tmp_path / "a.png"
    words = (
        "--shapes 9x700 --ops euler train --dtypes float16 --no-compile --seconds 0 --device cpu"
    )
    main([*words.split(), "--json", file, "--plot", str(picture)])
    saved = json.loads(Path(file).read_text())
    assert saved["machine"]["torch"] in torch.__version__
    assert saved["results"][0]["contestants"]["ours"]["peak_bytes"] == 9 * 700 * 2
    assert picture.stat().st_size > 1000
    main(["--compare", file, file])
    assert "1.00x" in capsys.readouterr().out.splitlines()[-1]


def test_a_stored_result_file_still_opens():
    results = report.load(Path(__file__).parents[1] / "data" / "results_format_1.json")
    assert "euler 8x8 float32" in report.table(results)


@pytest.mark.parametrize(
    "words", ["--shapes 8", "--ops nothing", "--show missing.json", "--device tpu"]
)
def test_bad_arguments_are_explained(words, capsys):
    with pytest.raises(SystemExit):
        main(words.split())
    assert words.split()[1] in capsys.readouterr().err


def test_half_precision_errs_less_than_the_usual_code(monkeypatch):
    monkeypatch.setattr(accuracy, "_SHAPE", (8, 100))
    for errors in (accuracy.sampling_errors(100), accuracy.gradient_errors()):
        assert 3 * errors.pop("ours") < min(errors.values())


def test_the_published_results_hold_the_whole_jobs(capsys):
    main(["--show", str(Path(__file__).parents[2] / "docs" / "results.json"), "--preset", "jobs"])
    assert f"in {len(jobs.JOBS)} cases" in capsys.readouterr().out


def test_a_sweep_repeats_and_stays_in_its_range():
    drawn = cases.sweep(100, 3, 10**6)
    assert drawn == cases.sweep(100, 3, 10**6)
    assert all(16 <= torch.Size(case.shape).numel() <= 2e6 for case in drawn)
    assert {case.op for case in drawn} == set(cases.SWEPT)
    for case in drawn:
        cases.check_case(case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(8, 1000), (8, 9000)])
def test_memory_held_for_the_backward_pass(backend, dtype, shape):
    x1, pred = torch.randn(shape).to(dtype), torch.randn(shape).to(dtype).requires_grad_()

    def forward():
        batch = fm.sample_path(x1)
        return batch, batch.loss(pred)

    allowed = 0 if backend == "triton" else 4 * x1.numel()
    assert memory_use(forward, x1.device)[1] - x1.nbytes < allowed + 2048


def test_the_self_check_passes_and_can_fail(capsys, monkeypatch):
    assert self_check.main() == 0
    monkeypatch.setattr(fm, "euler_step", lambda x, *others, **options: x)
    assert self_check.main() == 1
    assert "FAILED" in capsys.readouterr().out
