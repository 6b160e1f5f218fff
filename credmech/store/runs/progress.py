"""Show how much work there is and how long it will take: bars on a terminal, lines in a log."""

import contextlib
import sys
from collections.abc import Iterator
from time import monotonic

from tqdm.auto import tqdm

from credmech.store import processes

# Seconds. A log gets its first line after LOG_AFTER, and then one every LOG_EVERY.
LOG_AFTER, LOG_EVERY = 10, 30
_BAR_AFTER = 1

_active: list["Progress"] = []


class Progress:
    """The progress of one task. `total` is None where it is unknown, and may be changed."""

    def __init__(self, title: str, total: int | None, unit: str, done: int) -> None:
        self.title, self.total, self.unit, self.done = title, total, unit, done
        self._began = self._last = monotonic()
        self._n_timed = 0
        self._next_line = self._began + LOG_AFTER
        self._bar = tqdm(
            bar_format="{desc} |{bar}|" if total else "{desc}",
            total=total,
            delay=_BAR_AFTER,
            miniters=0,
            leave=False,
            disable=None if processes.is_main() else True,
        )

    def advance(self, count: int) -> None:
        """Count work that was just done."""
        self._n_timed += count
        self.skip(count)

    def skip(self, count: int) -> None:
        """Count work that was saved earlier, and so does not enter the estimate of time left."""
        self.done += count
        self._last = monotonic()
        if not self._n_timed:
            self._began = self._last
        if not self._bar.disable:
            self._bar.total = self.total and max(self.total, self.done)
            self._bar.set_description_str(str(self), refresh=False)
            self._bar.update(self.done - self._bar.n)
        elif self is _active[-1] and self._n_timed and self._last >= _active[0]._next_line:
            _active[0]._next_line = self._last + LOG_EVERY
            if unfinished := [str(task) for task in _active if task.done != task.total]:
                say("    " + "; ".join(unfinished))

    def __str__(self) -> str:
        if self.total is None:
            return f"{self.title}: {self.done:,} {self.unit}"
        text = f"{self.title}: {self.done:,} of {max(self.total, self.done):,} {self.unit}"
        if not self._n_timed or self.done >= self.total:
            return text
        per_item = (self._last - self._began) / self._n_timed
        seconds_left = per_item * (self.total - self.done) - min(monotonic() - self._last, per_item)
        return f"{text}, about {duration(seconds_left)} left"


@contextlib.contextmanager
def progress(title: str, total: int | None, unit: str, done: int = 0) -> Iterator[Progress]:
    """Track a task for the block. A line in a log also shows the tasks that enclose it."""
    tracker = Progress(title, total, unit, done)
    _active.append(tracker)
    try:
        yield tracker
    finally:
        _active.remove(tracker)
        tracker._bar.close()


def say(line: str) -> None:
    """Print a line on stderr, above any bars. Of several processes only the main one does."""
    if processes.is_main():
        tqdm.write(line, file=sys.stderr)
        sys.stderr.flush()


def duration(seconds: float) -> str:
    """Format seconds as "40 s", "12 min" or "3.5 h"."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
