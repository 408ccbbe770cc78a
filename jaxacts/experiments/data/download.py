"""Downloads the named datasets into the user's cache, once, and verifies them on each use."""

import contextlib
import dataclasses
import os
import tempfile
from pathlib import Path

import pooch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.runtime.cache import CACHE_VARIABLE, get_cache_directory


@dataclasses.dataclass(frozen=True)
class RemoteDataset:
    base_url: str
    checksums: dict[str, str]


_CIFAR_URL = "https://www.cs.toronto.edu/~kriz/"
_CIFAR10_HASH = "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_CIFAR100_HASH = "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
REMOTES = {
    "cifar10": RemoteDataset(_CIFAR_URL, {"cifar-10-binary.tar.gz": _CIFAR10_HASH}),
    "cifar100": RemoteDataset(_CIFAR_URL, {"cifar-100-binary.tar.gz": _CIFAR100_HASH}),
    "fashion-mnist": RemoteDataset(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
}


def fetch_dataset(name: str) -> Path:
    """Returns the path of the verified archive of `name`, or the directory of its files."""
    remote = REMOTES[name]
    directory = get_cache_directory() / name

    def is_verified(file: str) -> bool:
        path = directory / file
        algorithm, digest = remote.checksums[file].split(":")
        return path.is_file() and pooch.file_hash(str(path), algorithm) == digest

    missing = list(remote.checksums)
    try:
        missing = [file for file in missing if not is_verified(file)]
        if missing:
            _download_files(remote, missing, directory)
    except (OSError, ValueError) as error:  # Pooch reports a wrong checksum as a ValueError.
        urls = "".join(f"\n  {remote.base_url}{file}" for file in missing)
        mismatches = "".join(
            f"\n{directory / file} exists, but does not match its checksum."
            for file in missing
            if os.path.exists(directory / file)  # noqa: PTH110 (Path.exists may raise)
        )
        raise UserError(
            f"Could not download {name}: {error}\nTo install it manually, download{urls}\n"
            f"into {directory}, or pass the path of a copy instead of the name. "
            f"Set {CACHE_VARIABLE} to use another cache directory.{mismatches}"
        ) from error
    first, *others = remote.checksums
    return directory if others else directory / first


def _download_files(remote: RemoteDataset, files: list[str], directory: Path) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    columns = "{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    console = Console(stderr=True)
    console.out(f"Downloading into {directory}", highlight=False)
    pooch.get_logger().setLevel("WARNING")  # Its log lines would corrupt the progress bar.
    # Nothing enters the cache until every file is verified, and then by renaming, so that
    # several processes may download at once.
    with (
        tempfile.TemporaryDirectory(prefix=".download-", dir=directory.parent) as staging,
        Progress(*columns, console=console) as progress,
        contextlib.ExitStack() as stack,
    ):
        downloads = pooch.Pooch(Path(staging), remote.base_url, registry=remote.checksums)
        # Pooch leaves the connection open after an HTTP error.
        hooks = {"response": lambda response, **_: stack.enter_context(response)}
        for file in files:
            bar = _ProgressBar(progress, file)
            downloader = pooch.HTTPDownloader(bar, chunk_size=2**16, timeout=30, hooks=hooks)
            downloads.fetch(file, downloader=downloader)
        directory.mkdir(exist_ok=True)
        for file in files:
            Path(staging, file).replace(directory / file)


class _ProgressBar:
    """A Rich progress bar with the tqdm methods that Pooch calls."""

    def __init__(self, progress: Progress, description: str) -> None:
        self.total = 0  # Pooch sets it once the server has responded.
        self._progress = progress
        self._task = progress.add_task(description, total=None)

    def update(self, count: int) -> None:
        self._progress.update(self._task, advance=count, total=self.total or None)

    def reset(self) -> None:
        self._progress.update(self._task, completed=0)

    def close(self) -> None:
        pass
