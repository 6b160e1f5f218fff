"""Show how much work there is and how long it will take: bars on a terminal, lines in a log."""

import contextlib
import sys
from collections.abc import Iterator
from time import monotonic

from tqdm.auto import tqdm

from credmech.store import processes

# Seconds. A log gets its first line as soon as there is a pace to go by, and then few.
LOG_AFTER, LOG_EVERY = 10, 30
_BAR_AFTER = 1

_open: list["Progress"] = []


class Progress:
    """One piece of work. `total` is None where it is unknown, and may be set anew."""

    def __init__(self, title: str, total: int | None, unit: str, done: int) -> None:
        self.title, self.total, self.unit, self.done = title, total, unit, done
        self._began = self._last = monotonic()
        self._timed = 0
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
        self._timed += count
        self.skip(count)

    def skip(self, count: int) -> None:
        """Count work that was saved before, and so says nothing of the pace."""
        self.done += count
        self._last = monotonic()
        if not self._timed:
            self._began = self._last
        if not self._bar.disable:
            self._bar.total = self.total and max(self.total, self.done)
            self._bar.set_description_str(str(self), refresh=False)
            self._bar.update(self.done - self._bar.n)
        elif self is _open[-1] and self._timed and self._last >= _open[0]._next_line:
            _open[0]._next_line = self._last + LOG_EVERY
            if unfinished := [str(each) for each in _open if each.done != each.total]:
                say("    " + "; ".join(unfinished))

    def __str__(self) -> str:
        if self.total is None:
            return f"{self.title}: {self.done:,} {self.unit}"
        text = f"{self.title}: {self.done:,} of {max(self.total, self.done):,} {self.unit}"
        if not self._timed or self.done >= self.total:
            return text
        pace = (self._last - self._began) / self._timed
        left = pace * (self.total - self.done) - min(monotonic() - self._last, pace)
        return f"{text}, about {duration(left)} left"


@contextlib.contextmanager
def progress(title: str, total: int | None, unit: str, done: int = 0) -> Iterator[Progress]:
    """Follow a piece of work. A line in a log also tells of those that it is a part of."""
    own = Progress(title, total, unit, done)
    _open.append(own)
    try:
        yield own
    finally:
        _open.remove(own)
        own._bar.close()


def say(line: str) -> None:
    """Print a line on stderr, above any bars. Of several processes only the main one does."""
    if processes.is_main():
        tqdm.write(line, file=sys.stderr)
        sys.stderr.flush()


def duration(seconds: float) -> str:
    """Such as "40 s", "12 min" or "3.5 h"."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
