"""The result of `qairt.compare`, in the forms in which it is shown and saved."""

import json
import os
from pathlib import Path

from qairt._accuracy.compare.page import render_page
from qairt._accuracy.compare.report import Findings
from qairt._core.atomic import write_atomically
from qairt._core.paths import require_ending


class Comparison(Findings):
    """Each stage, "quantized" (on the CPU) and "HTP", against the float model on the CPU."""

    def table(self, top: int | None = None, width: int | None = None) -> str:
        """Give the findings as text, with every layer or only the `top` worst."""
        from qairt._accuracy.compare.text import as_text

        return as_text(self, top, width)

    def to_html(self) -> str:
        """Give one page that needs no other file and no network."""
        return render_page(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write an .html page or a .json file, and return its path."""
        is_json = require_ending(path, "comparison") == ".json"
        text = json.dumps(self.to_dict(), indent=2) + "\n" if is_json else self.to_html()
        write_atomically(Path(path), text.encode())
        return Path(path)

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<Comparison of {self.title}. {self.summary}>"
