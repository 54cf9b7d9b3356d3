"""A repository on the Hugging Face hub, or what the hub's local cache holds of it."""

import glob
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm
from rich.progress import Progress

from shoal_core.errors import ModelError

# The library has read the environment by now; its Xet downloader reads it later, for itself.
constants.HF_HUB_DISABLE_TELEMETRY = True
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

_TIMEOUT_S = 30


@dataclass(frozen=True)
class Repository:
    id: str
    online: bool
    progress: Progress

    def __str__(self) -> str:
        return self.id

    def files(self) -> list[str]:
        with self._explained():
            if self.online:
                # list_repo_files would retry for 23 s on a machine with no network.
                info = hub.HfApi().model_info(self.id, timeout=_TIMEOUT_S)
                return [file.rfilename for file in info.siblings or []]
            return [file.path for file in hub.get_cached_repo_tree(self.id)]

    def fetch(self, names: Sequence[str]) -> Path:
        """The local folder, once it holds these files."""
        with self._explained(), _download_bar(self.progress, visible=self.online) as bar:
            folder = hub.snapshot_download(
                self.id,
                allow_patterns=[glob.escape(name) for name in names],
                local_files_only=not self.online,
                tqdm_class=bar,
            )
        return Path(folder)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            advice = "accept its terms on the hub, and set HF_TOKEN"
            raise ModelError(f"{self} is a gated repository: {advice}") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            cause = "no such file, folder or hub repository (a private one needs HF_TOKEN)"
            raise ModelError(f"{self}: {cause}") from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            raise ModelError(f"{self}: the hub answered with HTTP status {status}") from error
        except Exception as error:  # the library lets its HTTP client's and Xet's errors through
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise ModelError(f"{self} is not cached, and cannot be downloaded: {cause}") from error


@contextmanager
def _download_bar(progress: Progress, visible: bool) -> Iterator[type[tqdm]]:
    """A tqdm class that draws on `progress`, since tqdm is all that the library reports to."""
    task = progress.add_task("Downloading", total=None, visible=visible)
    bars: list[tqdm] = []

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            options |= {"file": io.StringIO(), "disable": False}
            super().__init__(**options)  # type: ignore[no-untyped-call]
            if self.unit == "B":  # there are two of these, for bytes received and bytes written
                bars.append(self)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if total := max((bar.total for bar in bars), default=0):
                progress.update(task, total=total, completed=max(bar.n for bar in bars))

    try:
        yield Bar
    finally:
        for bar in bars:  # the library leaves them open, to draw once more when collected
            bar.close()
        bars.clear()
        progress.remove_task(task)
