"""Finding a model's files, in a folder or on the Hugging Face Hub, and failing to read them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    file_exists,
    hf_hub_download,
    list_repo_files,
    snapshot_download,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    IncompleteSnapshotError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from kvfork.arguments.names import near_match
from kvfork.params import DEFAULT_MODEL

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
PEFT_CONFIG = "adapter_config.json"
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class _DownloadBar(tqdm):
    """Shown only once there are bytes to fetch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hidden = {} if kwargs.get("unit") == "B" else {"disable": True}
        super().__init__(*args, **kwargs | hidden | {"delay": 0.1})  # type: ignore[no-untyped-call]

    def display(self, *args: Any, **kwargs: Any) -> Any:
        return bool(self.total) and super().display(*args, **kwargs)


@dataclass(frozen=True)
class Hub:
    """How to reach the hub. None leaves each to its client's settings."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | None = None


DEFAULT_HUB = Hub()


class Repository:
    """A folder, or one commit on the hub. Opening it fetches only its configs."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        role: str = "model",
        configs: bool = True,
        hub: Hub = DEFAULT_HUB,
    ) -> None:
        self.name = name
        self.hub = hub
        self._configs = [CONFIG, GENERATION_CONFIG, PEFT_CONFIG] if configs else []
        self._label = f"{role} {name!r}"
        self._revision = revision
        self._unreachable = False  # And some of its files are not cached.
        self.folder = Path(name).expanduser()
        self.on_hub = not (name and self.folder.is_dir())
        if self.on_hub:
            if configs:
                self._take_commit_of_config()
            self.fetch()
            self._revision = self.folder.name  # The commit, in case a branch moves meanwhile.
        elif revision is not None:
            raise ValueError(f"revision is for a hub id, but {self} is a folder")

    def __str__(self) -> str:
        return (
            self._label + " (as far as it is cached: the hub is out of reach)" * self._unreachable
        )

    def _take_commit_of_config(self) -> None:
        """A mirror's index may name a commit that it cannot list. Its files name one it can."""
        with suppress(Exception):  # `fetch` explains, or does with what is cached.
            # Asking first spares the download's retries where there is no network.
            if file_exists(self.name, CONFIG, revision=self._revision, token=self.hub.token):
                config = hf_hub_download(self.name, CONFIG, **self._arguments())
                self._revision = Path(config).parent.name

    def fetch(self, *patterns: str) -> None:
        """Have the files that match in `folder`, if there are any. A `*` matches `/` too.

        With no network, those that are cached will do, as in transformers.
        """
        if not self.on_hub:
            return
        wanted = [*self._configs, *patterns]
        try:
            found = snapshot_download(self.name, allow_patterns=wanted, **self._arguments())
        except LocalEntryNotFoundError as error:
            if _is_refusal(error.__cause__) or not (cached := self._cached()):
                raise ValueError(f"{self} {self._explain(error)}") from error
            found, self._unreachable = cached, True
        except Exception as error:  # The hub's client has errors of several families.
            raise ValueError(f"{self} {self._explain(error)}") from error
        self.folder = Path(found)

    def files(self) -> list[str]:
        """If the hub does not answer, those fetched before. In a folder, those at its top."""
        if not self.on_hub:
            return [path.name for path in self.folder.iterdir()]
        try:
            return list_repo_files(self.name, revision=self._revision, token=self.hub.token)
        except Exception:  # As in `fetch`.
            return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*")]

    def has(self, name: str) -> bool:
        """Of the files fetched so far."""
        return (self.folder / name).is_file()

    def _cached(self) -> str | None:
        try:
            return str(snapshot_download(self.name, local_files_only=True, **self._arguments()))
        except IncompleteSnapshotError as error:
            return error.snapshot_path
        except LocalEntryNotFoundError:
            return None

    def _arguments(self) -> dict[str, Any]:
        return {"revision": self._revision, "tqdm_class": _DownloadBar, **vars(self.hub)}

    def _near(self) -> str:
        """Among the folders beside it, and the models that have been downloaded."""
        with suppress(OSError, ValueError):
            cache = Path(self.hub.cache_dir or constants.HF_HUB_CACHE)
            cached = (path.name for path in cache.glob("models--*"))
            known = [DEFAULT_MODEL, *("/".join(name.split("--")[1:]) for name in cached)]
            # A name may lack its owner.
            names = {name.split("/")[-1] if "/" not in self.name else name: name for name in known}
            names |= {str(path): str(path) for path in Path(self.name).parent.glob("*/")}
            if self.name not in known and (match := near_match(self.name, names)):
                return f" (did you mean {names[match]!r}?)"
        return ""

    def _explain(self, error: Exception) -> str:
        answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
        match answer or error:
            case HFValidationError():
                return f"is neither a folder nor a hub id{self._near()}"
            case RevisionNotFoundError():
                return f"has no revision {self._revision!r}"
            case GatedRepoError():
                return f"is gated: ask for access on its page on the hub, then {_LOG_IN}"
            case RepositoryNotFoundError():
                absent = f"is not a folder, and on the hub it is private or absent{self._near()}"
                return f"{absent}: {_LOG_IN}"
            case HfHubHTTPError(response=response) if response.status_code in (401, 403):
                return (
                    f"is not a folder, and the hub denied access ({response.status_code}). If it "
                    f"is gated or private, {_LOG_IN}, with a token that may read it{self._near()}"
                )
        cause = " ".join(str(error).split())
        return f"is not a folder, and the hub did not serve it: {cause}{self._near()}"


def _is_refusal(error: BaseException | None) -> bool:
    return isinstance(error, HfHubHTTPError) and error.response.status_code < 500


@contextmanager
def reading(what: Path | str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Parsers raise anything at a damaged file.
        raise ValueError(f"cannot read {what}: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return {**json.loads(path.read_bytes())}
