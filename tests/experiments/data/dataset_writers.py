"""Writes a small dataset in each file format, without the code under test."""

import gzip
import io
import json
import pickle
import shutil
import struct
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


class Arrays(NamedTuple):
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def create_arrays(class_count=10, shape=(32, 32, 3), train_size=20, test_size=7):
    rng = np.random.default_rng(0)
    return Arrays(
        rng.integers(0, 256, (train_size, *shape), np.uint8),
        rng.permutation(train_size) % class_count,
        rng.integers(0, 256, (test_size, *shape), np.uint8),
        rng.integers(0, class_count, test_size),
    )


def create_class_names(count=10):
    return tuple(f"class {number:02}" for number in range(count))


def get_splits(data):
    return {"train": data[:2], "test": data[2:]}


def assert_arrays_equal(dataset, data):
    actual = dataset.train.images, dataset.train.labels, dataset.test.images, dataset.test.labels
    for actual_array, expected, dtype in zip(actual, data, [np.uint8, np.int32] * 2, strict=True):
        np.testing.assert_array_equal(actual_array, expected.astype(dtype), strict=True)
        assert actual_array.flags.c_contiguous


def write_file(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
    return path


def encode_image(image, format="PNG", **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def archive_directory(directory, archive_format):
    """Replaces `directory` with an archive of it."""
    archive = shutil.make_archive(str(directory), archive_format, directory.parent, directory.name)
    shutil.rmtree(directory)
    return directory.parent / archive


def flatten_planes(images):
    return np.stack([np.concatenate([x[..., c].ravel() for c in range(3)]) for x in images])


def split_cifar10_batches(data):
    parts = zip(np.array_split(data.x_train, 5), np.array_split(data.y_train, 5), strict=True)
    return {f"data_batch_{n}": part for n, part in enumerate(parts, 1)} | {"test_batch": data[2:]}


def write_cifar10_binary(root, data):
    directory = root / "cifar-10-batches-bin"
    for name, (x, y) in split_cifar10_batches(data).items():
        write_file(
            directory / f"{name}.bin",
            np.column_stack([y, flatten_planes(x)]).astype(np.uint8).tobytes(),
        )
    write_file(directory / "batches.meta.txt", "\n".join(create_class_names()).encode() + b"\n\n")
    return directory


def write_cifar100_binary(root, data):
    directory = root / "cifar-100-binary"
    for name, (x, y) in get_splits(data).items():
        records = np.column_stack([y // 5, y, flatten_planes(x)])
        write_file(directory / f"{name}.bin", records.astype(np.uint8).tobytes())
    write_file(directory / "fine_label_names.txt", "\n".join(create_class_names(100)).encode())
    write_file(directory / "coarse_label_names.txt", "\n".join(create_class_names(20)).encode())
    return directory


def dump_python2_pickle(value):
    """Returns the opcodes of Python 2's cPickle and NumPy 1, which Python 3 cannot write."""

    def dump(value):
        if isinstance(value, dict):
            return b"}(" + b"".join(dump(k) + dump(v) for k, v in value.items()) + b"u"
        if isinstance(value, list):
            return b"](" + b"".join(map(dump, value)) + b"e"
        if isinstance(value, int):
            return b"J" + struct.pack("<i", value)
        if isinstance(value, np.ndarray):
            return (
                b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
                + (b"(K\x01(" + b"".join(map(dump, value.shape)) + b"t")
                + b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
                + (b"(K\x03U\x01|NNN" + dump(-1) + dump(-1) + b"K\x00tb")
                + (b"\x89" + dump(value.tobytes()) + b"tb")
            )
        raw = value.encode() if isinstance(value, str) else value
        return b"T" + struct.pack("<i", len(raw)) + raw

    return b"\x80\x02" + dump(value) + b"."


def write_cifar10_python(root, data):
    directory = root / "cifar-10-batches-py"
    for name, (x, y) in split_cifar10_batches(data).items():
        batch = {"batch_label": name, "data": flatten_planes(x), "labels": y.tolist()}
        write_file(directory / name, dump_python2_pickle(batch))
    write_file(
        directory / "batches.meta", dump_python2_pickle({"label_names": list(create_class_names())})
    )
    return directory


def write_cifar100_python(root, data, dumps=dump_python2_pickle):
    directory = root / "cifar-100-python"
    for name, (x, y) in get_splits(data).items():
        batch = {
            "data": flatten_planes(x),
            "coarse_labels": (y // 5).tolist(),
            "fine_labels": y.tolist(),
        }
        write_file(directory / name, dumps(batch))
    write_file(
        directory / "meta", pickle.dumps({"fine_label_names": list(create_class_names(100))})
    )
    return directory


def write_parquet_shard(path, x, y, class_names=None, image="img", label="label"):
    table = pa.table({image: [{"bytes": encode_image(row), "path": None} for row in x], label: y})
    if class_names:
        features = {image: {"_type": "Image"}, label: {"_type": "ClassLabel", "names": class_names}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = table.replace_schema_metadata(metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_parquet(root, data, shard_count=2, **columns):
    directory = root / "plain_text"
    for name, (x, y) in get_splits(data).items():
        for index, rows in enumerate(np.array_split(np.arange(len(y)), shard_count)):
            path = directory / f"{name}-{index:05}-of-{shard_count:05}.parquet"
            write_parquet_shard(path, x[rows], y[rows], create_class_names(), **columns)
    return directory


def encode_idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_idx(root, data):
    directory = root / "raw"
    for name, (x, y) in zip(("train", "t10k"), get_splits(data).values(), strict=True):
        write_file(directory / f"{name}-images-idx3-ubyte.gz", gzip.compress(encode_idx(x[..., 0])))
        write_file(directory / f"{name}-labels-idx1-ubyte.gz", gzip.compress(encode_idx(y)))
    return directory


def write_class_directories(root, data, class_names=None):
    directory = root / "photos"
    for name, (x, y) in get_splits(data).items():
        for index, (image, label) in enumerate(zip(x, y, strict=True)):
            write_file(
                directory / name / (class_names or create_class_names())[label] / f"{index}.png",
                encode_image(image),
            )
    return directory


def write_npz(root, data):
    directory = root / "arrays"
    directory.mkdir(parents=True)
    np.savez_compressed(directory / "set.npz", **data._asdict())
    return directory


COLOR, GRAY, HUNDRED_CLASSES = (
    create_arrays(),
    create_arrays(shape=(9, 6, 1)),
    create_arrays(class_count=100, train_size=100),
)
FORMATS = {
    "cifar10-binary": (write_cifar10_binary, COLOR),
    "cifar100-binary": (write_cifar100_binary, HUNDRED_CLASSES),
    "cifar10-python": (write_cifar10_python, COLOR),
    "cifar100-python": (write_cifar100_python, HUNDRED_CLASSES),
    "parquet": (write_parquet, COLOR),
    "parquet-gray": (write_parquet, GRAY),
    "idx": (write_idx, GRAY),
    "directories": (write_class_directories, COLOR),
    "directories-gray": (write_class_directories, GRAY),
    "npz": (write_npz, COLOR),
    "npz-gray": (write_npz, GRAY),
}
