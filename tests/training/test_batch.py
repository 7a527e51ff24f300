import pytest
from hypothesis import given
from hypothesis import strategies as st

from wattline.core.errors import UserError

torch = pytest.importorskip("torch")
from wattline.training.batch import find_batch_size  # noqa: E402


class Card:
    """A simulated card of `capacity` bytes, of which a sample takes one."""

    def __init__(self, capacity, step_s):
        self.capacity, self.step_s, self.clock_s, self.peak, self.running_s = capacity, step_s, 0.0, 0, 0.0

    def step(self, size):
        if size > self.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.peak = max(self.peak, size)
        took_s = self.step_s(size, self.running_s)
        self.clock_s, self.running_s = self.clock_s + took_s, self.running_s + took_s

    def now_s(self):
        return self.clock_s

    def capacity_bytes(self):
        return self.capacity

    def peak_bytes(self):
        return self.peak

    def reset(self):
        self.peak, self.running_s = 0, 0.0


@given(st.integers(2, 50_000))
def test_where_throughput_keeps_rising_the_choice_is_near_the_limit_and_under_it(capacity):
    card = Card(capacity, lambda size, _: 1.0)
    choice = find_batch_size(card.step, meter=card)
    assert 0.75 * choice.limit_bytes <= choice.batch_size <= choice.limit_bytes == int(0.9 * capacity)
    assert len({trial.batch_size for trial in choice.trials}) == len(choice.trials) < 25


def test_a_size_that_throttles_after_its_burst_loses():
    card = Card(1000, lambda size, running_s: (0.01 + size / 1e3) * (1.3 if size > 128 and running_s > 1 else 1))
    choice = find_batch_size(card.step, meter=card)
    assert choice.batch_size == 128
    assert {trial.outcome for trial in choice.trials} == {"ran", "over_limit", "out_of_memory"}


def test_nothing_fitting_is_refused_and_other_errors_pass_through():
    card = Card(4, lambda size, _: 1.0)
    with pytest.raises(UserError, match="a batch of 8 does not fit"):
        find_batch_size(card.step, smallest=8, meter=card)
    with pytest.raises(UserError, match="above 0"):
        find_batch_size(card.step, seconds=float("nan"), meter=card)
    with pytest.raises(UserError, match="percentage or GiB"):
        find_batch_size(card.step, memory_limit=90, meter=card)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        find_batch_size(lambda size: torch.ones(2, 3) @ torch.ones(2, 3), meter=card)


@pytest.mark.gpu
def test_on_a_gpu_it_survives_running_out():
    model = torch.nn.Linear(4096, 4096).to("cuda", torch.bfloat16)

    def step(size):
        model(torch.randn(size, 4096, device="cuda", dtype=torch.bfloat16)).square().mean().backward()

    torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
    try:
        choice = find_batch_size(step, memory_limit=4 * 2**30, smallest=1024, largest=2**20, seconds=0.1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    print(choice)
    assert "out_of_memory" in {trial.outcome for trial in choice.trials}
    assert all(trial.peak_bytes <= 2**31 for trial in choice.trials if trial.outcome == "ran")
    step(choice.batch_size)
