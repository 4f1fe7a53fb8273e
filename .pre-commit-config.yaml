# The tools come from .venv, which `.ci/run lint` makes, so their versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^pyg_sage_ext/
        pass_filenames: false
      - id: imports
        name: import rules
        entry: .venv/bin/lint-imports
        language: system
        files: ^pyg_sage_ext/
        pass_filenames: false
