"""A checkpoint as an MLflow model: its description, its `MLmodel` file, and the loader that this names.

The description is a tag of each model version. With it, a client needs nothing from Postgres.
"""

import json
import platform
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from lineal.methods.errors import InputError
from lineal.methods.settings import Settings
from lineal.recipes.components import load_component
from lineal.recipes.loading import recipe_class
from lineal.recipes.serving import Columns, Predictor, Serving

if TYPE_CHECKING:
    import pandas

DESCRIPTION_TAG = "lineal.model"
MODEL_FILE = "MLmodel"
FILES_ROUTE = "/lineal/files"
"""Where the workspace's own MLflow server hands out the store's files, each under its hash."""


def _inside_a_folder(path: str) -> str:
    if path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise ValueError("a checkpoint's file lies inside its folder")
    return path


class ModelDescription(Settings):
    format: Literal[1] = 1
    label: str
    method: str
    files: list[
        tuple[
            Annotated[str, AfterValidator(_inside_a_folder)],
            Annotated[str, Field(pattern="^[0-9a-f]{64}$")],
            int,
        ]
    ]
    """The path, hash and size of each weight file."""
    merged: bool
    """Whether the files are a base and an adapter, which a download merges."""
    serving: Serving | None
    """None if these weights make no predictions."""
    copies: str | None
    """The artifact folder where a shared MLflow holds the files, each under its hash."""


def _types(columns: Columns) -> list[tuple[str, Any, bool]]:
    """Each column's name, its type in MLflow, and whether it is required."""
    from mlflow.types.schema import Array, DataType, Object, Property

    def convert(kind: Any) -> Any:
        if isinstance(kind, str):
            return DataType[kind]
        return Array(Object([Property(*one) for one in _types(kind[0])]))

    return [(name.removesuffix("?"), convert(kind), not name.endswith("?")) for name, kind in columns.items()]


def _signature(serving: Serving) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    def schema(columns: Columns) -> Schema:
        return Schema([ColSpec(kind, name, required) for name, kind, required in _types(columns)])

    kinds = {bool: "boolean", int: "long", float: "double", str: "string"}
    params = [ParamSpec(name, kinds[type(value)], value) for name, value in serving.params.items()]
    return ModelSignature(schema(serving.inputs), schema(serving.outputs), ParamSchema(params))


def write_model_file(description: ModelDescription, path: Path) -> None:
    """It lists no requirements, since MLflow would look for them on a public index."""
    from mlflow.models import Model

    serving = description.serving
    model = Model(signature=_signature(serving) if serving else None)
    model.add_flavor("python_function", loader_module=__name__, python_version=platform.python_version())
    own = description.model_dump(mode="json", include={"label", "method", "serving"})
    model.add_flavor("lineal", **own)
    model.save(str(path))


def _present(value: Any) -> Any:
    """Leaves out the missing values of records, at any depth."""
    if isinstance(value, dict):
        return {name: _present(one) for name, one in value.items() if one is not None}
    return [_present(one) for one in value] if isinstance(value, list) else value


def _rows(data: "pandas.DataFrame", inputs: Columns) -> list[dict[str, Any]]:
    """MLflow makes one row of `{"name": ["a", "b"]}`, and does not check the type of a text. This does."""
    rows: list[dict[str, Any]] = _present(json.loads(data.to_json(orient="records")))
    texts = {name.removesuffix("?"): name[-1] != "?" for name, kind in inputs.items() if kind == "string"}
    if len(rows) == 1 and (lists := {n: rows[0][n] for n in texts if isinstance(rows[0].get(n), list)}):
        if len({len(values) for values in lists.values()}) > 1:
            raise InputError(f"The lists {' and '.join(lists)} differ in length.")
        spread = zip(*lists.values(), strict=True)
        rows = [rows[0] | dict(zip(lists, values, strict=True)) for values in spread]
    for number, row in enumerate(rows):
        for name, required in texts.items():
            if not isinstance(row.get(name, None if required else ""), str):
                raise InputError(f"Row {number} has no text as its {name}.")
    return rows


class _LoadedModel:
    def __init__(self, predictor: Predictor, serving: Serving, columns: list[str]) -> None:
        self._predictor = predictor
        self._columns = columns
        self._serving = serving

    def get_raw_model(self) -> Predictor:
        return self._predictor

    def predict(self, data: "pandas.DataFrame", params: Mapping[str, Any] | None = None) -> Any:
        """MLflow has checked both arguments against the signature."""
        import pandas
        from mlflow.exceptions import MlflowException

        try:
            rows = _rows(data, self._serving.inputs)
            found = self._predictor.predict(rows, {**self._serving.params, **(params or {})})
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        index = data.index if len(data) == len(rows) else None
        return pandas.DataFrame(found, index=index, columns=self._columns)


def _load_pyfunc(path: str) -> _LoadedModel:
    """What `mlflow.pyfunc.load_model` calls with the downloaded folder."""
    from mlflow.exceptions import MlflowException
    from mlflow.models import Model

    model = Model.load(str(Path(path, MODEL_FILE)))
    own = model.flavors["lineal"]
    try:
        if own["serving"] is None or (named := recipe_class(own["method"]).PREDICTOR) is None:
            raise InputError(
                f"{own['label']} makes no predictions. `mlflow.artifacts.download_artifacts` gives its files."
            )
        serving = Serving.model_validate(own["serving"])
        predictor = load_component(named, "predictor", {})(Path(path), serving.settings)
        return _LoadedModel(predictor, serving, model.get_output_schema().input_names())
    except InputError as error:
        raise MlflowException.invalid_parameter_value(str(error)) from None
