"""Mirrors each checkpoint as a version of an MLflow model, and the head's branch as its aliases."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, Row

from lineal.db.checkpoints import StoredFile, has_adapter
from lineal.db.mirror import (
    checkpoint_names,
    note_version,
)
from lineal.db.rounds import Round, get_round
from lineal.methods.errors import InputError
from lineal.workspace.mlflow_models import DESCRIPTION_TAG, ModelDescription

if TYPE_CHECKING:  # MLflow is slow to import, and reads variables then that the mirror must set first.
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion


def describe_model(name: str) -> str:
    return f"The checkpoints of the Lineal experiment {name}."


def mirror_versions(
    client: MlflowClient,
    connection: Connection,
    name: str,
    along: Sequence[Round],
    stored: Sequence[Row[Any]],
    copies: Mapping[int, str],
) -> dict[str, str]:
    """Registers each checkpoint, inherited ones too, as a version of a model named after the experiment.

    Versions are identified by their tags and never by their stored number, because users delete versions and
    MLflow numbers those of a recreated model from 1 again. `copies` has the weights' address, by round.
    Returns the version that each alias should name.
    """
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name, description=describe_model(name))
    on_branch = {item.id: item for item in along}
    present = _versions(client, name)
    wanted: dict[str, str] = {}
    for checkpoint in stored:
        made_in = on_branch.get(checkpoint.round_id) or get_round(connection, checkpoint.round_id)
        same = present[checkpoint.content_hash, str(checkpoint.id)]
        description = _describe(checkpoint, made_in, copies.get(made_in.id), same)
        if any(one.tags.get(DESCRIPTION_TAG) != description for one in same):
            _redescribe(client, same, description)
        version = next((str(one.version) for one in same if one.run_id == checkpoint.mlflow_run_id), None)
        version = version or _register(client, name, checkpoint, description)
        if checkpoint.own and checkpoint.mlflow_version != version:
            note_version(connection, checkpoint.id, version)
        if checkpoint.round_id in on_branch:
            wanted |= {_alias(label): version for label in (checkpoint.label, checkpoint.alias) if label}
            if checkpoint.id == along[-1].checkpoint_id:
                wanted["head"] = version
    return wanted


def _describe(checkpoint: Row[Any], made_in: Round, copies: str | None, same: Sequence[ModelVersion]) -> str:
    """`same` are the checkpoint's versions so far."""
    files = [StoredFile(*file) for file in checkpoint.files or ()]
    merged = has_adapter(files)
    try:
        serving = made_in.recipe.serving([file.path for file in files])
        merged = merged and made_in.recipe.MERGER is not None
    except InputError:  # The method is the user's own, and its code is not here.
        if known := next((one.tags[DESCRIPTION_TAG] for one in same if DESCRIPTION_TAG in one.tags), None):
            return str(known)
        serving = None
    return ModelDescription(
        label=checkpoint.label,
        method=made_in.stored_recipe["method"],
        files=list(files),
        merged=merged,
        serving=serving,
        copies=copies,
    ).model_dump_json()


def _redescribe(client: MlflowClient, same: Sequence[ModelVersion], description: str) -> None:
    """Also in other models, since a fork's version or a user's copy is read through the same source."""
    for run_id in {one.run_id for one in same}:
        for one in client.search_model_versions(f"run_id = '{run_id}'") if run_id else same:
            if one.tags.get("lineal.checkpoint_id") == same[0].tags["lineal.checkpoint_id"]:
                client.set_model_version_tag(one.name, one.version, DESCRIPTION_TAG, description)


def model_versions(client: MlflowClient, model: str) -> list[ModelVersion]:
    page = client.search_model_versions(f"name = '{model}'")
    versions = list(page)
    while page.token:
        page = client.search_model_versions(f"name = '{model}'", page_token=page.token)
        versions += page
    return versions


def _versions(client: MlflowClient, model: str) -> dict[tuple[str | None, ...], list[ModelVersion]]:
    """By hash and checkpoint, since the hash alone repeats if a round takes no step.

    An original comes before a user's copy of it.
    """
    found = defaultdict(list)
    for one in sorted(model_versions(client, model), key=lambda one: int(one.version)):
        found[tuple(map(one.tags.get, ("lineal.content_hash", "lineal.checkpoint_id")))].append(one)
    return found


def _register(client: MlflowClient, model: str, checkpoint: Row[Any], description: str) -> str:
    """`lineal.workspace.mlflow_files` makes the source a folder of weights."""
    tags = {
        "lineal.checkpoint_id": checkpoint.id,
        "lineal.content_hash": checkpoint.content_hash,
        "lineal.label": checkpoint.label,
        "lineal.parent_id": checkpoint.parent_id or "",
        "lineal.round_id": checkpoint.round_id,
        DESCRIPTION_TAG: description,
    }
    source = f"lineal://checkpoints/{checkpoint.key}"
    made = client.create_model_version(model, source, checkpoint.mlflow_run_id, tags, await_creation_for=0)
    return str(made.version)


def _alias(label: str) -> str:
    """Makes a label a valid alias. MLflow reserves `latest` and names such as `v3`."""
    alias = re.sub(r"[^\w-]", "-", label.lower())
    return f"label-{alias}" if re.fullmatch(r"head|latest|v\d+", alias) else alias


def set_aliases(client: MlflowClient, connection: Connection, model: str, wanted: dict[str, str]) -> None:
    ours = {*map(_alias, checkpoint_names(connection))}
    present = {alias: str(version) for alias, version in client.get_registered_model(model).aliases.items()}
    for alias in (present.keys() - wanted.keys()) & ours:  # Aliases that users have set are left alone.
        client.delete_registered_model_alias(model, alias)
    for alias, version in wanted.items():
        if present.get(alias) != version:
            client.set_registered_model_alias(model, alias, version)
