"""Lets MLflow read `lineal://checkpoints/KEY`, the source of a model version.

The version's tag lists the files. They come from the workspace's store if that is at hand, and otherwise
through MLflow. No database is used, and no workspace is made.

MLflow loads this module through an entry point whenever it is imported. So nothing else imports it, and most
of Lineal is imported on first use.
"""

import os
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import urlsplit

from mlflow.entities import FileInfo
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import RESOURCE_DOES_NOT_EXIST
from mlflow.store.artifact.artifact_repo import ArtifactRepository

from lineal.methods.checkpoints import ADAPTER_WEIGHTS
from lineal.methods.errors import InputError, LinealError, RunError

if TYPE_CHECKING:
    from lineal.db.checkpoints import StoredFile
    from lineal.workspace.mlflow_models import ModelDescription
    from lineal.workspace.store import Store


@contextmanager
def _in_mlflows_terms() -> Iterator[None]:
    try:
        yield
    except LinealError as error:
        raise MlflowException(str(error), RESOURCE_DOES_NOT_EXIST) from None


def _store_at_hand() -> "Store | None":
    from lineal.workspace.settings import current_workspace
    from lineal.workspace.store import Store

    workspace = current_workspace()
    return Store() if workspace.store_url or os.access(workspace.home / "store", os.W_OK) else None


def _files(model: "ModelDescription") -> "list[StoredFile]":
    from lineal.db.checkpoints import StoredFile

    return [StoredFile(*file) for file in model.files]


class CheckpointFiles(ArtifactRepository):
    """A read-only tree with a folder of weights for each checkpoint. The URI may name any level of it."""

    @cached_property
    def _models(self) -> "dict[str, ModelDescription]":
        return {}

    def _describe(self, name: str) -> "ModelDescription":
        """`name` is the key of the checkpoint's training run. Older sources have its id or its hash."""
        from mlflow import MlflowClient
        from pydantic import ValidationError

        from lineal.workspace.mlflow_models import DESCRIPTION_TAG, ModelDescription

        source = f"lineal://checkpoints/{name}"
        wanted = f"tags.`lineal.content_hash` = '{name}'" if len(name) == 64 else f"source_path = '{source}'"
        search = MlflowClient(self.tracking_uri, self.registry_uri).search_model_versions
        # A copy of a version may outlive every original with its source, if a fork has the checkpoint now.
        versions = list(search(wanted) or search(f"tags.`lineal.checkpoint_id` = '{name}'"))
        # A user may have changed a copy's tags, so the originals come first.
        versions.sort(key=lambda one: (not str(one.source).startswith("lineal:"), one.creation_timestamp))
        described: dict[str | None, ModelDescription] = {}
        try:
            for one in reversed([one for one in versions if DESCRIPTION_TAG in one.tags]):
                found = ModelDescription.model_validate_json(one.tags[DESCRIPTION_TAG])
                described[one.tags.get("lineal.checkpoint_id")] = found
        except ValidationError:
            raise InputError(
                f"The tag {DESCRIPTION_TAG} of {source} is damaged, or from a later version of Lineal."
            ) from None
        hashes = {one.tags.get("lineal.content_hash") for one in versions} - {None}
        uses = {one.model_dump_json(include={"method", "serving"}) for one in described.values()}
        if (count := max(len(hashes), len(uses))) > 1:
            raise InputError(
                f"{source} stands for {count} checkpoints in this MLflow. Delete the model version, "
                "and `lineal workspace mirror` registers it again under a source of its own."
            )
        if not described:
            raise InputError(
                f"MLflow has no description of {source}. Run `lineal workspace mirror` in its workspace."
            )
        return next(iter(described.values()))

    def _locate(self, path: str | None) -> "tuple[ModelDescription, str]":
        """The checkpoint, and the part of the path that lies inside it."""
        whole = posixpath.normpath(f"{urlsplit(self.artifact_uri).path}/{path or ''}")
        name, _, inside = whole.strip("/").partition("/")
        if name not in self._models:
            self._models[name] = self._describe(name)
        return self._models[name], inside

    def _holder(self, model: "ModelDescription") -> ArtifactRepository:
        """Where MLflow has the checkpoint's files, each under its hash."""
        from mlflow import get_tracking_uri
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        from lineal.workspace.mlflow_models import FILES_ROUTE

        address = self.tracking_uri or get_tracking_uri()
        if model.copies is None and not address.startswith("http"):
            raise InputError(
                f"The weights of {model.label} were freed, or are in another workspace. Set LINEAL_HOME to "
                "the one that registered this version, or MLFLOW_TRACKING_URI to its MLflow server."
            )
        return get_artifact_repository(model.copies or address.rstrip("/") + FILES_ROUTE, address)

    def _fetch(self, model: "ModelDescription", file: "StoredFile", target: Path, *, copy: bool) -> None:
        """Checks the file against its hash. Without `copy`, the target may be a link into the store."""
        from lineal.methods.hashing import file_hash
        from lineal.workspace.settings import masked

        if (store := _store_at_hand()) and store.fs.exists(store.blob(file.sha256)):
            store.write_out([file._replace(path=target.name)], target.parent, copy=copy)
            return
        holder = self._holder(model)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            holder._download_file(file.sha256, str(target))
        except (MlflowException, OSError) as error:
            behind = ", or `lineal workspace mirror` has yet to copy them" if model.copies else ""
            raise RunError(
                f"{file.path} of {model.label} cannot be fetched: {masked(error)[:300]}\n"
                f"If MLflow lacks it, the weights were freed by a prune{behind}."
            ) from None
        if file_hash(target) != file.sha256:
            target.unlink()
            raise RunError(
                f"{file.path} of {model.label} arrived damaged. In its workspace, `lineal workspace verify` "
                "checks the store." + (f" Or delete its copy in {model.copies}." if model.copies else "")
            )

    @_in_mlflows_terms()
    def list_artifacts(self, path: str | None = None) -> list[FileInfo]:
        from lineal.workspace.mlflow_models import MODEL_FILE

        model, inside = self._locate(path)
        prefix = f"{inside}/" if inside else ""
        sizes = {MODEL_FILE: None} | {file.path: file.bytes for file in _files(model)}
        entries = {}
        for whole, size in sizes.items():
            if whole.startswith(prefix):
                name, _, deeper = whole.removeprefix(prefix).partition("/")
                size = None if deeper else size
                entries[name] = FileInfo(posixpath.join(path or "", name), bool(deeper), size)
        return list(entries.values())

    @_in_mlflows_terms()
    def download_artifacts(self, artifact_path: str, dst_path: str | None = None) -> str:
        """Merges any adapter, since a program without PEFT would load the base alone, and say nothing."""
        from lineal.recipes.components import load_component
        from lineal.recipes.loading import recipe_class
        from lineal.workspace.mlflow_models import MODEL_FILE, write_model_file

        model, inside = self._locate(artifact_path)
        if inside or not model.merged:
            return str(super().download_artifacts(artifact_path, dst_path))  # type: ignore[no-untyped-call]
        merge = load_component(recipe_class(model.method).MERGER or "", "merger", {})
        folder = Path(dst_path or tempfile.mkdtemp(), artifact_path or "").absolute()
        with tempfile.TemporaryDirectory(prefix="lineal-checkout-") as stored:
            for file in _files(model):
                self._fetch(model, file, Path(stored, file.path), copy=False)
            merge(Path(stored), folder)
        write_model_file(model, folder / MODEL_FILE)
        return str(folder)

    @_in_mlflows_terms()
    def _download_file(self, remote_file_path: str, local_path: str) -> None:
        from lineal.workspace.mlflow_models import MODEL_FILE, write_model_file

        model, inside = self._locate(remote_file_path)
        if (file := next((one for one in _files(model) if one.path == inside), None)) is None:
            if inside != MODEL_FILE:
                raise InputError(f"The checkpoint has no file {inside!r}.")
            write_model_file(model, Path(local_path))
            return
        if model.merged and inside.endswith(".safetensors") and inside != ADAPTER_WEIGHTS:
            raise InputError(
                f"{inside} holds only the base under this checkpoint's adapter. "
                "Download the whole version, which merges the two."
            )
        self._fetch(model, file, Path(local_path), copy=True)

    def log_artifact(self, local_file: str, artifact_path: str | None = None) -> NoReturn:
        raise MlflowException.invalid_parameter_value("A Lineal checkpoint cannot be changed.")

    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> NoReturn:
        self.log_artifact(local_dir, artifact_path)
