"""The description of a task's metric, which is all that statistics and reports know of a task."""

import dataclasses

FRACTION = "%"


@dataclasses.dataclass(frozen=True)
class Metric:
    """The quantity by which runs are ranked. Its fields are keys in ``study.json``.

    Attributes:
        name: Its name in prose, such as "mean squared error".
        key: Its name in columns, after ``test_`` or ``validation_``. It is "loss" if the metric is
            the evaluation loss.
        higher_is_better: Its direction.
        unit: Such as "nats". ``FRACTION`` is a fraction of the examples, shown as a percentage.
    """

    name: str
    key: str
    higher_is_better: bool
    unit: str = ""

    @property
    def is_fraction(self) -> bool:
        return self.unit == FRACTION

    @property
    def sign(self) -> int:
        """The factor that makes an improvement positive."""
        return 1 if self.higher_is_better else -1

    def format_value(self, value: float) -> str:
        """Returns ``value`` without a unit, except for a percent sign.

        >>> Metric("accuracy", "accuracy", True, FRACTION).format_value(0.5)
        '50.00%'
        """
        return f"{value:.2%}" if self.is_fraction else f"{value:#.5g}".rstrip(".")
