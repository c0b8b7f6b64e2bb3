"""Prefect flows: the order of work in a round."""

import os

from lineal.workspace.settings import QUIET

for _name, _value in QUIET.items():  # Prefect reads these when it is imported.
    os.environ.setdefault(_name, _value)
