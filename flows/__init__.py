"""Prefect flows: the order of work in a round."""

import logging
import os

from lineal.workspace.settings import QUIET

for _name, _value in QUIET.items():  # Prefect reads these when it is imported.
    os.environ.setdefault(_name, _value)

# At exit, these would print how much they have yet to send, after a run's last word.
for _name in ("EventsWorker", "APILogWorker"):
    logging.getLogger(_name).addHandler(logging.NullHandler())
