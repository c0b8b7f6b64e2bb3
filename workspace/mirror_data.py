"""Shows a round's training data on its last MLflow run: the digest as an input, and a table of samples."""

from __future__ import annotations

import importlib
import json
from itertools import islice
from typing import TYPE_CHECKING, Any

from lineal.db.bulk import storable
from lineal.db.rounds import Round
from lineal.methods.errors import InputError
from lineal.workspace.database import reading
from lineal.workspace.settings import masked

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

SAMPLES = 20
SAMPLES_FILE = "samples.json"
SAMPLES_TAG = "lineal.samples"
_CELL_CHARACTERS = 10_000
_DIGEST_DIGITS = 32  # MLflow takes at most 36.
_TABLES_TAG = "mlflow.loggedArtifacts"


def send_dataset(client: MlflowClient, run_id: str, made_in: Round) -> None:
    """MLflow ignores an input that the run has already."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    if made_in.dataset_hash:
        source = json.dumps({"tags": {"lineal.dataset_hash": made_in.dataset_hash}})
        dataset = Dataset(f"round {made_in.number}", made_in.dataset_hash[:_DIGEST_DIGITS], "code", source)
        client.log_inputs(run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])])


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    cut = "…" if len(value) > _CELL_CHARACTERS else ""
    return storable(masked(value[: 2 * _CELL_CHARACTERS]))[:_CELL_CHARACTERS] + cut


def _samples(made_in: Round) -> list[dict[str, Any]]:
    module = importlib.import_module(made_in.recipe.LINEAGE) if hasattr(made_in.recipe, "LINEAGE") else None
    if module is None or not hasattr(module, "samples_of"):
        return []
    with reading() as connection:
        return list(islice(module.samples_of(connection, made_in), SAMPLES))


def send_samples(client: MlflowClient, run: Run, made_in: Round) -> None:
    """Writes what `log_table` does. That function appends, so a repeated call would double the rows."""
    try:
        rows = _samples(made_in)
    except (InputError, ImportError):  # The user's own code is not here. A later pass may find it.
        return
    run_id = run.info.run_id
    if rows:
        columns = list(rows[0])
        table = {"columns": columns, "data": [[_cell(row[name]) for name in columns] for row in rows]}
        client.log_dict(run_id, table, SAMPLES_FILE)
        listed = json.loads(run.data.tags.get(_TABLES_TAG, "[]"))
        if (entry := {"path": SAMPLES_FILE, "type": "table"}) not in listed:
            client.set_tag(run_id, _TABLES_TAG, json.dumps([*listed, entry]))
    client.set_tag(run_id, SAMPLES_TAG, len(rows))
