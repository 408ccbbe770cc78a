"""The ``jaxacts`` command."""

import importlib.util
import signal
import sys

# The top-level modules of the train extra that the base install does not include.
_TRAIN_EXTRA_MODULES = (
    "filelock",
    "jinja2",
    "matplotlib",
    "PIL",
    "pooch",
    "pyarrow",
    "sklearn",
    "tyro",
)


def main() -> None:
    if missing := [name for name in _TRAIN_EXTRA_MODULES if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"The jaxacts command requires the train extra (missing: {', '.join(missing)}).\n"
            'Install it with pip install "jaxacts[train]", or ".[train]" in a checkout.'
        )
    try:
        from jaxacts.experiments import cli

        sys.exit(cli.run_command(sys.argv[1:]))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
