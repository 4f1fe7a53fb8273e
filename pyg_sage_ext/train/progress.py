"""What a run shows on stderr: a bar on a terminal or in a notebook, and otherwise lines."""

import sys
from typing import Any

from tqdm import tqdm


class Progress:
    """A log file would get a copy of the bar for each time that it is drawn."""

    def __init__(self, epochs: int, steps: int, quiet: bool) -> None:
        watched = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
        self._epochs, self._prints = epochs, not (quiet or watched)
        self._bar = tqdm(total=steps, unit="step", disable=quiet or not watched)
        self.advance = self._bar.update

    def begin(self, epoch: int) -> None:
        self._bar.set_description(f"epoch {epoch}/{self._epochs}", refresh=False)
        self._bar.n = self._bar.last_print_n = 0

    def end(self, record: dict[str, Any]) -> None:
        shown = {
            name: f"{record[name]:.4g}" for name in ("loss", "val") if record[name] is not None
        }
        self._bar.set_postfix(shown, refresh=False)
        if self._prints:
            figures = "".join(f"{name} {value}, " for name, value in shown.items())
            line = f"epoch {record['epoch']}/{self._epochs}: {figures}{record['seconds']:.2f} s"
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()
