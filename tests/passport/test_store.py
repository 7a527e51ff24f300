import json
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from msgspec.structs import replace
from recordings import SAMPLES

from wattline.core.errors import UserError
from wattline.core.locks import in_turn
from wattline.passport.datasheets import DATASHEETS
from wattline.passport.store import load_passport, save_passport, update_passport


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    return len(whole) == len(part) and all(map(contains, whole, part)) if isinstance(part, list) else whole == part


@pytest.mark.parametrize("name", ["passport-v1.json", "passport-v1-in-service.json"])
def test_the_version_1_samples_open_whole(name):
    path = SAMPLES / name
    assert contains(json.loads(msgspec.json.encode(load_passport(path))), json.loads(path.read_text()))


@pytest.mark.parametrize("name", DATASHEETS)
def test_every_bundled_passport_survives_saving(name, tmp_path):
    passport = load_passport(name.upper())
    save_passport(tmp_path / "passport.json", passport)
    assert load_passport(tmp_path) == passport
    assert passport.source == ("measured" if name in ("h100-sxm", "h200-sxm") else "datasheet")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade Wattline"),
        (lambda text: text[:500], "not valid JSON"),
        (lambda text: "{}", "not a Wattline passport"),
        (lambda text: "[" * 100_000, "nested too deeply"),
        (lambda text: text.replace('"bandwidth_gb_s": ', '"bandwidth_gb_s": -'), "bandwidth_gb_s"),
    ],
)
def test_a_damaged_or_newer_passport_is_refused_with_the_cause(tmp_path, damage, cause):
    (tmp_path / "passport.json").write_text(damage((SAMPLES / "passport-v1.json").read_text()))
    with pytest.raises(UserError, match=cause):
        load_passport(tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"), [("h100-sxn", "did you mean h100-sxm"), ("", "no GPU"), ("x" * 999, "no GPU")]
)
def test_an_unknown_name_is_refused(name, cause):
    with pytest.raises(UserError, match=cause):
        load_passport(name)


def test_writers_of_one_passport_lose_none_of_each_others_changes(tmp_path):
    save_passport(path := tmp_path / "passport.json", replace(load_passport("l40s"), product=""))

    def add(letter):
        update_passport(path, lambda passport: replace(passport, product=passport.product + letter))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, "abcdefghijklmnop"))
    assert "".join(sorted(load_passport(path).product)) == "abcdefghijklmnop"


def test_a_writer_does_not_wait_for_ever(tmp_path):
    with in_turn(tmp_path), pytest.raises(UserError, match="another program has held"), in_turn(tmp_path, 0.05):
        pass
