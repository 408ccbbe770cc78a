# The hooks use the versions in requirements.lock. `make hooks` installs them.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^jaxacts/
        pass_filenames: false
      - id: import-order
        name: import order
        entry: .venv/bin/lint-imports
        language: system
        files: ^jaxacts/
        pass_filenames: false
