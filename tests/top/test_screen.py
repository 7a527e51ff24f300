"""The live view: its frames at any size, its keys, and the real program on a terminal."""

import asyncio
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_node import Node
from msgspec.structs import replace
from terminal import Terminal

from wattline.report.top.app import GpuBoard, HelpScreen, TopApp
from wattline.report.top.lines import width_of
from wattline.report.top.screen import ViewChoice, frame, places_of
from wattline.top.feeds import LocalFeed
from wattline.top.snapshot import GpuProcess, unreachable
from wattline.top.watch import NodeWatch


class Fixed:
    def __init__(self, node):
        self.latest = lambda: node


@pytest.fixture(scope="module")
def nodes():
    """A node of eight cards, of which number 5 has failed; the same without it; and one that does not answer."""
    made = Node(cards=8)
    made.cards[5].xids = [79]
    ill = LocalFeed(made.run(10).agent).latest()
    process = GpuProcess(pid=7, memory_mib=900, user="ml", name="[red]学習.py", command="python [red]学習.py")
    well = replace(ill, health="ok", gpus=[replace(ill.gpus[0], index=n, processes=[process]) for n in range(8)])
    return {"ill": ill, "well": well, "silent": unreachable("gone", "its agent does not answer", well)}


def watching(*snapshots):
    watch = NodeWatch([Fixed(node) for node in snapshots], 2.0)
    watch.update()
    return watch


def shown(watch, size=(80, 24), **choice):
    return ["".join(part.text for part in line) for line in frame(watch, ViewChoice(**choice), *size).lines]


@settings(max_examples=80)
@given(
    kinds=st.lists(st.sampled_from(["ill", "well", "silent", "empty", "large"]), min_size=1, max_size=9),
    size=st.tuples(st.integers(1, 260), st.integers(1, 70)),
    grid=st.sampled_from([None, True, False]),
    at=st.integers(0, 500),
)
def test_a_frame_fills_any_screen_exactly_and_shows_the_cursor(nodes, kinds, size, grid, at):
    large = [replace(nodes["well"].gpus[0], index=n) for n in range(20)]
    more = {"empty": replace(nodes["well"], gpus=[]), "large": replace(nodes["well"], gpus=large)}
    watch = watching(*((nodes | more)[kind] for kind in kinds))
    places = places_of(watch.overview.nodes)
    made = frame(watch, ViewChoice(cursor := places[at % len(places)], grid), *size)
    assert [width_of(line) for line in made.lines] == [size[0]] * size[1]
    (spot,) = (spot for spot in made.spots if spot.place == cursor)
    assert 0 <= spot.row - made.choice.scrolled < len(made.shown)


def test_eight_cards_fit_a_small_terminal_and_the_cursor_starts_on_the_worst(nodes):
    lines = shown(watching(nodes["ill"]))
    assert "■ 1 fail  ● 7 ok" in lines[0]
    assert [line[1:].split()[:3] for line in lines[2:10]] == [
        [str(n), *("■ fail" if n == 5 else "● ok").split()] for n in range(8)
    ]
    assert lines[7].startswith("▌")
    assert any("Xid 79" in line and "drain" in line for line in lines[10:])


def test_the_heading_counts_a_nodes_own_fault_though_its_cards_are_ok(nodes):
    broken = replace(nodes["well"], health="fail", findings=nodes["ill"].gpus[5].findings)
    assert "■ 1 node   ● 16 ok" in shown(watching(nodes["well"], broken))[0]


def test_a_process_is_listed_without_the_folders_of_its_program_and_script(nodes):
    process = GpuProcess(pid=7, memory_mib=9, command="/opt/venv/bin/python3 /home/ml/src/train.py --out /data/run2")
    node = replace(nodes["well"], gpus=[replace(nodes["well"].gpus[0], processes=[process])])
    assert any("GiB  python3 train.py --out /data/run2" in line for line in shown(watching(node), (100, 40)))


def test_sixty_four_cards_fit_as_a_grid_and_a_silent_node_shows_no_reading(nodes):
    watch = watching(*[nodes["well"]] * 7, nodes["silent"])
    lines = shown(watch)
    assert ("? 8 unknown" in lines[0], "≥" in lines[0]) == (True, True)
    assert [line.count("%") for line in lines[2:10]] == [8] * 7 + [0]
    rows = [line for line in shown(watch, (120, 90)) if "no data" in line]
    assert (len(rows), any(" W" in row or "°C" in row or "● ok" in row for row in rows)) == (8, False)


def test_keys_and_the_mouse(nodes):
    async def use():
        async with (app := TopApp(watching(*[nodes["well"]] * 6, nodes["ill"], nodes["silent"]))).run_test() as pilot:
            board, seen = app.query_one(GpuBoard), []
            for key in ("up", "left", "n", "n", "v", "t"):
                await pilot.press(key)
                seen.append(board._choice.cursor)
            assert seen[:4] == [(5, 5), (5, 4), (6, 5), (7, -1)]
            assert "v grid" in (keys := board.render_line(23).text) or "more" in keys
            assert "last 10 min" in keys
            await pilot.press("v")
            await pilot.click(GpuBoard, offset=(board._frame.spots[2].left + 3, 3))
            assert board._choice.cursor == (1, 2)
            assert any("python [red]学習.py" in board.render_line(y).text for y in range(24))
            await pilot.press("?")
            assert isinstance(app.screen, HelpScreen)

    asyncio.run(use())


def test_the_program_runs_on_a_terminal_and_gives_it_back():
    with Terminal("top", "--replay", "h100-sxm", "--interval", "0.5s") as terminal:
        terminal.wait_for("replay of h100-sxm", "● ok")
        assert terminal.end("q") == 0
    assert "\x1b[?1049l" in terminal.output


@pytest.mark.gpu
def test_on_a_card_under_load(wattline):
    import torch

    x, done = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16), threading.Event()

    def work():
        while not done.is_set():
            for _ in range(50):
                torch.mm(x, x)
            torch.cuda.synchronize()

    threading.Thread(target=work, daemon=True).start()
    try:
        with Terminal("top", "--interval", "1s") as terminal:
            terminal.wait_for("Of ceiling", "power cap")
            assert terminal.end("q") == 0
        gpus = wattline("top", "--json", "--after", "12s").json["nodes"][0]["gpus"]
    finally:
        done.set()
    print(gpu := max(gpus, key=lambda gpu: gpu["power_w"]))
    assert (gpu["state"], gpu["health"], gpu["limit"], gpu["throttle"]) == ("up", "ok", "power", "none")
    assert gpu["processes"] is not None
    assert 0.85 < gpu["compute_share"] < 1.15
