"""Whether a new signature is worth recording, which costs several eager calls."""

FREE_RECORDINGS = 8
"""Programs that may go without a replay before recording backs off."""
LONGEST_PAUSE = 4096


class BackOff:
    """Past the free ones, a signature has to come back soon, and each unused program doubles the pause."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._recent: dict[object, None] = {}
        self._recordings = 0
        self._last_recording = 0

    def admits(self, signature: object, clock: int, reused: int) -> bool:
        """`reused` counts the programs that have been replayed. A yes counts as a recording."""
        excess = self._recordings - reused - FREE_RECORDINGS
        came_back = self._recent.pop(signature, False) is None
        if excess < 0 or (came_back and clock - self._last_recording >= min(1 << excess, LONGEST_PAUSE)):
            self._recordings += 1
            self._last_recording = clock
            return True
        self._recent[signature] = None
        if len(self._recent) > self._memory:
            del self._recent[next(iter(self._recent))]
        return False
