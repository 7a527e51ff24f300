import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wattline.core.errors import UserError
from wattline.kernels import table, tuning
from wattline.kernels.rates import rates_of
from wattline.kernels.schemes import SCHEMES
from wattline.kernels.search import candidates, default_variant, expert_variants
from wattline.kernels.variants import SHARED_BYTES, GemmProblem, Variant, layout
from wattline.report.tune import show_tuning

H100 = "NVIDIA H100 80GB HBM3"
SAMPLE = Path(__file__).parents[1] / "samples" / "tuning-v1.json"
LARGE = GemmProblem("w8a8", 4096, 28672, 4096)
SPRINTER, STAYER, THRIFTY, SLOW = (Variant(256, 128, slots=2, band=band) for band in (1, 2, 4, 8))
BURST_US = {SLOW: 1400, THRIFTY: 900, STAYER: 779, SPRINTER: 771}
HELD = {SPRINTER: (854, 600), STAYER: (808, 565), THRIFTY: (905, 540)}  # SLOW must be pruned before this is asked


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WATTLINE_CACHE", str(tmp_path))
    table.forget()
    yield
    table.forget()


def ranked(objective, problem=LARGE, held=HELD.__getitem__):
    return tuning.rank(problem, list(BURST_US), BURST_US.__getitem__, held, objective)


def test_the_sustained_run_decides():
    assert [trial.variant for trial in ranked("time").finalists] == [STAYER, SPRINTER]
    assert [trial.variant for trial in ranked("energy").finalists] == [THRIFTY, STAYER, SPRINTER]


def test_energy_is_not_guessed():
    with pytest.raises(UserError, match="use --by time"):
        ranked("energy", held=lambda variant: (800, None))


def test_rates_and_the_view(capsys):
    rankings = [
        ranked("time"),
        ranked("time", GemmProblem("w8a8", 1, 28672, 4096)),
        ranked("time", GemmProblem("fp8", 1, 8, 8)),
    ]
    rates = rates_of(ranking.choice("time") for ranking in rankings)
    assert list(rates) == ["w8a8"]
    assert rates["w8a8"].tflops.value == pytest.approx(1190.7, abs=0.1)
    assert rates["w8a8"].gb_s.value == pytest.approx(28672 * 4096 / 808e3)
    show_tuning(tuning.KernelTuning(H100, "time", rankings, rates, Path("table.json"), Path("passport.json")))
    shown = capsys.readouterr().out
    assert "256 × 128 *" in shown
    assert "1,191 TOP/s" in shown


def test_a_kept_choice_overrides_the_default_for_its_card_and_bucket():
    table.keep(H100, [ranked("energy").choice("energy")])
    table.keep(H100, [ranked("time", GemmProblem("fp8", 300, 512, 512)).choice("time")])
    assert table.choose(GemmProblem("w8a8", 9000, 28672, 4096), H100, 132) == THRIFTY
    assert table.choose(GemmProblem("fp8", 512, 512, 512), H100, 132) == STAYER
    assert table.choose(GemmProblem("fp8", 256, 512, 512), H100, 132) != STAYER
    assert table.choose(LARGE, "NVIDIA H200", 132) != THRIFTY


def test_the_first_format_still_opens():
    table.table_path(H100).parent.mkdir()
    shutil.copy(SAMPLE, table.table_path(H100))
    assert table.choose(GemmProblem("w4a16", 3, 2048, 2048), H100, 132) == Variant(8, 128, split=4, resident=3)


@pytest.mark.parametrize(
    "change", [{"tokens": 7}, {"split": 0}, {"resident": -1}, {"band": 0}, {"slots": 2}, {"stack": 2}]
)
def test_a_damaged_table_is_named(change):
    data = json.loads(SAMPLE.read_text())
    data["choices"][0]["variant"] |= change
    table.table_path(H100).parent.mkdir()
    table.table_path(H100).write_text(json.dumps(data))
    with pytest.raises(UserError, match=r"nvidia-h100-80gb-hbm3\.json.*Delete that file"):
        table.choose(LARGE, H100, 132)


@given(st.sampled_from([128, 192, 256]), st.integers(1, 132), st.integers(0, 131))
def test_a_last_wave_is_cut_into_as_many_equal_pieces_as_run_at_once(channels, at_once, tiles):
    variant, last_wave = Variant(128, channels, slots=1), tiles % at_once
    pieces = variant.pieces(LARGE, last_wave, at_once)
    assert (variant.groups % pieces, pieces * last_wave <= at_once) == (0, True)
    assert pieces == variant.groups or variant.groups * last_wave > at_once
    assert variant.pieces(GemmProblem("fp8", 4096, 4096, 4096, experts=8), last_wave, at_once) == 1


SIZES = st.integers(1, 300) | st.integers(1, 200_000)


@given(
    st.sampled_from([*SCHEMES, "fp8_block", "w16a16"]),
    SIZES,
    SIZES,
    SIZES,
    st.sampled_from([32, 64, 128]),
    st.booleans(),
    st.integers(8, 144),
)
def test_every_gemm_has_a_variant_that_fits(scheme, m, n, k, group_size, zeros, sms):
    problem = GemmProblem(scheme, m, n, k, group_size, zeros and scheme == "w8a8")
    variants = candidates(problem, sms)
    assert default_variant(problem, sms) in variants
    assert all(layout(problem, variant).total_bytes <= SHARED_BYTES for variant in variants)


@given(st.sampled_from([*SCHEMES, "fp8_block"]), SIZES, SIZES, SIZES, st.integers(1, 1024), st.integers(8, 144))
def test_every_layer_of_experts_has_two_variants_that_share_a_table(scheme, pairs, width, inner, experts, sms):
    problems = [GemmProblem(scheme, pairs, n, k, experts=experts) for n, k in ((2 * inner, width), (width, inner))]
    first, second = expert_variants(*problems, sms)
    assert first.tokens == second.tokens
    assert all(layout(*each).total_bytes <= SHARED_BYTES for each in zip(problems, (first, second), strict=True))


def test_what_is_tuned():
    assert {(p.n, p.k) for p in tuning.requested()} == {(28672, 4096), (4096, 14336), (6144, 4096), (4096, 4096)}
    asked = tuning.requested(shapes=["64X128"], tokens="1, 8,9", schemes=["fp8"])
    assert asked == [GemmProblem("fp8", 8, 64, 128), GemmProblem("fp8", 9, 64, 128)]
    assert tuning.with_rate_problems(asked)[2:] == [GemmProblem("fp8", m, 28672, 4096) for m in (1, 4096)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "4096"], "28672x4096"),
        (["--shape", "0x64"], "whole numbers from 1"),
        (["--tokens", "1,nan"], "whole numbers from 1"),
        (["--tokens", ""], "whole numbers from 1"),
        (["--scheme", "int3"], "choose one of"),
        (["--by", "watts"], "energy"),
        (["--hold", "3"], "with a unit"),
        (["--by", "energy", "--hold", "100ms"], "power cannot be read"),
        ([], "sees no GPU"),
    ],
)
def test_bad_use(wattline, monkeypatch, arguments, message):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    run = wattline("tune", *arguments)
    assert (run.status, run.out) == (2, "")
    assert message in run.err
