"""An engine's API server: one event loop, which a request passes on its way in and each token on its way out."""

from heapq import heapreplace

from msgspec import Struct
from msgspec.structs import replace

# As measured in vLLM. Its loop takes turns among the requests in hand, so it has done this share of its work on all
# that came together before it hands the first of them on.
SHARED_INTAKE = 0.6
LOOP_TURNS = 4  # that a request and its first token wait out, in each of which the loop streams one step's tokens


class FrontEndCosts(Struct, frozen=True):
    intake_s: float = 0.0  # of the event loop, for each request
    token_s: float = 0.0  # of a tokenizer thread, for each token of a prompt
    tokenizers: int = 1  # threads: with several, a short prompt overtakes long ones that came with it
    stream_s: float = 0.0  # of the event loop, for each token that it sends
    merged_sequences: float = 0  # up to so many, a loop that is behind sends several tokens at once, and catches up

    def alone_s(self, prompt_tokens: float, sequences: float) -> float:
        """What it adds to a first token, where no other request comes at the same time."""
        return self.intake_s + self.token_s * prompt_tokens + LOOP_TURNS * self.stream_s * sequences

    def scaled(self, factor: float) -> "FrontEndCosts":
        intake_s, token_s, stream_s = (factor * each for each in (self.intake_s, self.token_s, self.stream_s))
        return replace(self, intake_s=intake_s, token_s=token_s, stream_s=stream_s)


class FrontEnd:
    def __init__(self, costs: FrontEndCosts, slowdown: float = 1.0) -> None:
        self._intake_s, self._token_s = slowdown * costs.intake_s, slowdown * costs.token_s
        self._loop_s, self._threads_s = 0.0, [0.0] * costs.tokenizers  # when each is next free

    def receive(self, sent_s: float, requests: int) -> None:
        """Take in so many that were sent together. Call it in order of time, and then `ready_s` for each."""
        self._loop_s = (sent_s if sent_s > self._loop_s else self._loop_s) + SHARED_INTAKE * self._intake_s * requests

    def ready_s(self, prompt_tokens: int) -> float:
        """When the next of them reaches the scheduler."""
        read_s = self._loop_s = self._loop_s + (1 - SHARED_INTAKE) * self._intake_s
        free_s = self._threads_s[0]
        heapreplace(self._threads_s, done_s := (read_s if read_s > free_s else free_s) + self._token_s * prompt_tokens)
        return done_s
