"""The few things that we ask of a device's shell. Each method returns a script."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

START_MARK = "qairt-started:"
"""Every script prints this and its process id first, to set it apart from a login's greetings."""


class Shell(ABC):
    """Writes scripts for one kind of shell. Paths have forward slashes, and are quoted here."""

    @abstractmethod
    def wrap(self, script: str) -> str:
        """What the device's login shell is given, whichever that is."""

    @abstractmethod
    def kill(self, process_id: int) -> str:
        """End a script and whatever it started."""

    @abstractmethod
    def launch(
        self, arguments: Sequence[str], folder: str, search: Mapping[str, Sequence[str]]
    ) -> str:
        """Run a program in `folder`, with folders put first in these search-path variables."""

    @abstractmethod
    def survey(self) -> str:
        """Print `machine=`, `glibc=` or `qnx=`, and best first, `python=` and `chip=`."""

    @abstractmethod
    def claim_folder(self, parent: str | None) -> str:
        """Make or find a folder that is this user's alone, and print it as `folder=`."""

    @abstractmethod
    def make_folder(self, folder: str) -> str: ...

    @abstractmethod
    def remove(self, folder: str) -> str: ...

    @abstractmethod
    def list_sizes(self, folder: str) -> str:
        """If the folder exists, mark it as used, and print `size=0` and each file's `size=`.

        Empty files are left out.
        """

    @abstractmethod
    def idle(self) -> str:
        """Wait for the end of the input."""

    @abstractmethod
    def pin(self, root: str, holder: int, keys: Sequence[str]) -> str:
        """If the process `holder` lives, pin these sets in its name, and print `holder=`."""

    @abstractmethod
    def unpin(self, root: str, holder: int, keys: Sequence[str]) -> str: ...

    @abstractmethod
    def list_sets(self, root: str) -> str:
        """Remove the pins of holders that have ended, and print `pin=` for each other one.

        Then print `set=`, the kilobytes and the name of each subfolder, the last used first.
        """

    @abstractmethod
    def evict(self, root: str, keys: Sequence[str]) -> str:
        """Remove each of these sets that has no pin, even a moment's old."""

    @abstractmethod
    def list_first_results(self, folder: str) -> str:
        """Print `file=` and the relative path of each file under any `Result_0` in the folder."""

    @abstractmethod
    def copy_known(self, root: str, tag: str, name: str, folder: str) -> str:
        """Copy `name` to `folder` from a child of `root` that holds the file `tag`, if any does."""

    @abstractmethod
    def digest(self, folder: str, name: str, tag: str) -> str:
        """If the file exists, put `tag` beside it and print `sha256=`, empty for lack of a tool."""

    @abstractmethod
    def publish(self, partial: str, folder: str) -> str:
        """Rename a finished folder, unless another process got there first."""
