"""Load time and peak memory of each format, at CIFAR's size and at ten times that.

    python benchmarks/loading.py [--scales 1 10] [--formats npz parquet]

Each dataset is generated in a temporary directory (up to 2 GB at ten times), by repeating 1,000
smooth random images, and loaded once by a new process while its files are in the page cache.
"""

import argparse
import concurrent.futures
import functools
import gzip
import importlib
import io
import multiprocessing
import os
import pickle
import resource
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

BLOCK_SIZE = 1000
BLOCKS_PER_BATCH = 10  # CIFAR-10 has five training batches and one test batch of 10,000.
BATCH_NAMES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
BATCH_COUNTS = {"train": 5, "test": 1}
LABELS = np.arange(BLOCK_SIZE, dtype=np.uint8) % 10


@functools.cache
def create_images() -> np.ndarray:
    coarse = np.random.default_rng(0).integers(0, 256, (BLOCK_SIZE, 4, 4, 3), np.uint8)
    return np.stack([np.asarray(Image.fromarray(image).resize((32, 32))) for image in coarse])


def encode_pngs() -> list[bytes]:
    buffers = [io.BytesIO() for _ in range(BLOCK_SIZE)]
    for image, buffer in zip(create_images(), buffers, strict=True):
        Image.fromarray(image).save(buffer, "PNG")
    return [buffer.getvalue() for buffer in buffers]


def flatten_planes() -> np.ndarray:
    return create_images().transpose(0, 3, 1, 2).reshape(BLOCK_SIZE, -1)


def encode_records() -> bytes:
    return np.column_stack([LABELS, flatten_planes()]).tobytes()


def write_binary(directory: Path, block_count: int) -> None:
    for name in BATCH_NAMES:
        (directory / f"{name}.bin").write_bytes(encode_records() * block_count)


def write_tar_gz(directory: Path, block_count: int) -> None:
    # Gzip streams concatenate, so one block is compressed once, and reading costs the same.
    block = encode_records()
    compressed = gzip.compress(block, 6)
    with (directory / "cifar.tar.gz").open("wb") as archive:
        for name in BATCH_NAMES:
            info = tarfile.TarInfo(f"{name}.bin")
            info.size = len(block) * block_count
            archive.write(gzip.compress(info.tobuf()) + compressed * block_count)
            archive.write(gzip.compress(bytes(-info.size % tarfile.BLOCKSIZE)))
        archive.write(gzip.compress(bytes(tarfile.RECORDSIZE)))


def write_python(directory: Path, block_count: int) -> None:
    batch = {
        "data": np.tile(flatten_planes(), (block_count, 1)),
        "labels": LABELS.tolist() * block_count,
    }
    for name in BATCH_NAMES:
        (directory / name).write_bytes(pickle.dumps(batch, 4))


def write_npz(directory: Path, block_count: int) -> None:
    arrays: dict[str, Any] = {}
    for split, batch_count in BATCH_COUNTS.items():
        arrays[f"x_{split}"] = np.tile(create_images(), (batch_count * block_count, 1, 1, 1))
        arrays[f"y_{split}"] = np.tile(LABELS, batch_count * block_count)
    np.savez(directory / "set.npz", **arrays)


def write_parquet(directory: Path, block_count: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"img": [{"bytes": png} for png in encode_pngs()], "label": LABELS})
    for split, batch_count in BATCH_COUNTS.items():
        split_table = pa.concat_tables([table] * (batch_count * block_count))
        pq.write_table(
            split_table, directory / f"{split}-00000-of-00001.parquet", use_dictionary=False
        )


def write_class_directories(directory: Path, block_count: int) -> None:
    originals = [directory / f".{index}.png" for index in range(BLOCK_SIZE)]
    for original, png in zip(originals, encode_pngs(), strict=True):
        original.write_bytes(png)
    for split, batch_count in BATCH_COUNTS.items():
        for label in range(10):
            (directory / split / str(label)).mkdir(parents=True)
        for index in range(batch_count * block_count * BLOCK_SIZE):
            os.link(originals[index % BLOCK_SIZE], f"{directory}/{split}/{index % 10}/{index}.png")


WRITERS = {
    "binary": write_binary,
    "binary.tar.gz": write_tar_gz,
    "python": write_python,
    "npz": write_npz,
    "parquet": write_parquet,
    "directories": write_class_directories,
}


def get_peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure_load(directory: Path) -> str:
    from jaxacts.experiments.data import load

    importlib.import_module("jaxacts.experiments.data.discovery")  # Excludes imports from timing.
    memory, wall, cpu = get_peak_megabytes(), time.perf_counter(), time.process_time()
    data = load(directory)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    memory = get_peak_megabytes() - memory
    assert np.array_equal(data.test.images[-BLOCK_SIZE:], create_images())
    array_megabytes = (data.train.images.nbytes + data.test.images.nbytes) / 1e6
    return (
        f"{len(data.train) + len(data.test):,} | {wall:.2f} | {cpu:.2f} | "
        f"{memory:,.0f} | {memory / array_megabytes:.2f}"
    )


def run_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` in a child process, which inherits this process's peak memory."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    options = parser.parse_args()
    print("| format | images | wall s | CPU s | peak MB | peak / arrays |")
    print("|---|--:|--:|--:|--:|--:|")
    for format in options.formats:
        for scale in options.scales:
            with tempfile.TemporaryDirectory() as directory:
                run_in_new_process(WRITERS[format], Path(directory), scale * BLOCKS_PER_BATCH)
                print(
                    f"| {format} | {run_in_new_process(measure_load, Path(directory))} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
