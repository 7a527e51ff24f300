import numpy as np
import pytest
from scipy.stats import CensoredData, ecdf

from wattline.core.errors import UserError
from wattline.diagnose.survival import Lifetimes, kaplan_meier, read_lifetimes, survival


def fleet(count, seed=0):
    """Cool cards fail at 0.1 a year and hot ones at 0.3. Each is watched for up to six years."""
    random = np.random.default_rng(seed)
    hot = random.integers(0, 2, count)
    life, watched = random.exponential(1 / (0.1 + 0.2 * hot)), random.uniform(0, 6, count)
    return Lifetimes(
        np.minimum(life, watched).round(3), life <= watched, {"aisle": (["cool", "hot"], hot)}, "years", []
    )


def test_the_curve_is_scipys():
    lives = fleet(500)
    ages, share, low, high = kaplan_meier(lives.age, lives.failed)
    assert share == pytest.approx(ecdf(CensoredData.right_censored(lives.age, ~lives.failed)).sf.evaluate(ages))
    assert np.all((low <= share) & (share <= high))


def test_intervals_hold_the_truth_nine_times_in_ten():
    results = [survival(fleet(400, seed), age=1) for seed in range(100)]
    medians = [result.groups[1].half_fail for result in results]
    held = (
        [result.effects[0].hazard_ratio.holds(3) for result in results],
        [result.groups[1].surviving.holds(np.exp(-0.3)) for result in results],
        [wait.low <= np.log(2) / 0.3 <= (wait.high or np.inf) for wait in medians],
    )
    assert [0.83 <= np.mean(each) <= 0.98 for each in held] == [True] * 3


def test_nothing_is_said_past_the_records():
    cool = survival(fleet(400), age=1, horizon=10).groups[0]
    assert (cool.surviving, cool.half_fail.value) == (None, None)


def test_the_command(wattline, tmp_path):
    lives = fleet(200)
    rows = zip((365 * lives.age).round().astype(int), lives.failed, lives.factors["aisle"][1], strict=True)
    lines = [f"{days};{'YES' if failed else 'no'};{'<b>hot' if hot else 'cool'}\n" for days, failed, hot in rows]
    (tmp_path / "cards.csv").write_text("Days;Failed;Aisle\n" + "".join(lines), encoding="utf-16")
    run = wattline("survival", tmp_path / "cards.csv", "--by", "aisle", "--html", tmp_path / "page.html")
    assert run.status == 0
    assert f"200 cards, of which {lives.failed.sum()} failed" in run.out
    assert "Last 365 more days" in run.out
    assert "<b>hot" not in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("years,dead\n2.5,false\n", "needs a fleet"),
        ("years,dead\n" + "2.5,maybe\n" * 30, "does not say whether the card failed"),
        ("years,dead\n" + "-1,true\n" * 30, "is not an age"),
        ("time_s,temp_c\n0,60\n", "has no column named"),
    ],
    ids=range(4),
)
def test_one_card_or_its_telemetry_gives_no_date(tmp_path, text, cause):
    (tmp_path / "cards.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_lifetimes(tmp_path / "cards.csv")


def test_titans_batches_and_cages_on_cards_left_out(shared):
    lives = read_lifetimes(shared / "telemetry/fleet/titan_gpu_lifetimes.csv", by=("batch", "cage"))
    # As statsmodels' PHReg gives them.
    assert [effect.hazard_ratio.value for effect in survival(lives).effects] == pytest.approx([11.6, 3.05, 9.74], 0.01)
    fitted, (batch, cage) = np.arange(len(lives.age)) % 2 == 0, (places for _, places in lives.factors.values())
    factors = {name: (levels, places[fitted]) for name, (levels, places) in lives.factors.items()}
    old = survival(lives._replace(age=lives.age[fitted], failed=lives.failed[fitted], factors=factors), 2, 2).groups[3:]
    for number, group in enumerate(old):
        unseen = ~fitted & (batch == 1) & (cage == number) & (lives.age > 2)
        seen = ecdf(CensoredData.right_censored(lives.age[unseen], ~lives.failed[unseen])).sf.evaluate(4)
        assert group.surviving.value == pytest.approx(seen, abs=0.03)


def test_a_stray_spelling_is_no_level_of_its_own(tmp_path):
    rows = [f"{'old' if n % 2 else 'new'},{1 + n % 7},{n % 3 == 0}" for n in range(40)]
    (tmp_path / "cards.csv").write_text("\n".join(["batch,years,dead", "Old,2,false", "new.,2,false", *rows, ""]))
    lives = read_lifetimes(tmp_path / "cards.csv", by=["batch"])
    assert lives.factors["batch"][0] == ["new", "old"]
    assert "'Old' as 'old'" in lives.notes[0]
