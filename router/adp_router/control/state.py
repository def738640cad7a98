"""The roster on disk, so that it outlasts a restart. Everything here blocks."""

import fcntl
import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from adp_router.control.roster import VERSION, Roster


class StateError(Exception):
    """The text reads "what is wrong; how to fix it"."""


class _Head(BaseModel):
    version: int


class StateFolder:
    """One router has it from its opening to `close`. Each method may raise `StateError`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "state.json"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._folder = os.open(folder, os.O_RDONLY)
        except (OSError, ValueError) as error:
            raise StateError(f"the folder cannot be opened ({error}); check the path") from None
        try:
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise StateError(f"another router is using {folder}; give each a folder of its own") from None
        except OSError:
            pass  # some network file systems have no locks

    def close(self) -> None:
        os.close(self._folder)

    def read(self) -> Roster:
        try:
            text = self.path.read_text("utf-8-sig")
            if _Head.model_validate_json(text).version > VERSION:
                raise StateError(f"{self.path} is of a later release; run that one, or move the file away")
            roster = Roster.model_validate_json(text)
            for pool in roster.pools.values():
                for name, change in pool.changes.items():
                    change.entry(name)  # so that damaged keys are found now
        except FileNotFoundError:
            return Roster()
        except OSError as error:
            raise StateError(f"{self.path} cannot be read ({error.strerror}); check its owner") from None
        except (ValidationError, UnicodeDecodeError):
            raise StateError(f"{self.path} is damaged; restore it, or move it away to start afresh") from None
        return roster

    def write(self, roster: Roster) -> None:
        """A crash leaves the old file or the new one, whole. It may hold the engines' keys."""
        draft = self.path.with_suffix(".draft")
        try:
            draft.touch(mode=0o600)
            with draft.open("w", encoding="utf-8") as file:
                file.write(roster.model_dump_json(indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        except OSError as error:
            raise StateError(
                f"{self.path} cannot be written ({error.strerror}); make room, or check its owner"
            ) from None
