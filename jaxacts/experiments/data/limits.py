"""Dataset size limits. Readers check the sizes in file headers before they allocate."""

from jaxacts.experiments.errors import UserError

MAX_BYTES = 16 * 2**30
MAX_EXAMPLES = 10_000_000
MAX_CLASSES = 100_000
MAX_SIDE = 256  # Larger images are scaled down, not rejected.


def check_size(source: str, byte_count: int = 0, example_count: int = 0) -> None:
    """Raises `UserError` if `byte_count` or `example_count` exceeds its limit."""
    if example_count > MAX_EXAMPLES:
        raise UserError(
            f"{source} has {example_count:,} examples, over the limit of {MAX_EXAMPLES:,}."
        )
    if byte_count > MAX_BYTES:
        raise UserError(
            f"{source} needs at least {byte_count / 2**30:,.1f} GiB, over the limit of "
            f"{MAX_BYTES / 2**30:g} GiB. Use fewer or smaller examples, or data.from_iterables."
        )
