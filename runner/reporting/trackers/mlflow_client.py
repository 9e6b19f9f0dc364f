"""`logger=mlflow`."""

import getpass
import os
import posixpath
import re
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from runner.reporting.figures import Figures
from runner.reporting.tables import printable, shortened
from runner.reporting.trackers.client import Job, Picture, Point
from runner.reporting.trackers.options import MlflowOptions
from runner.utils.files import locked
from runner.utils.typed import shown

_STATUSES = {"completed": "FINISHED", "failed": "FAILED"}
_LONGEST_KEY, _LONGEST_VALUE = 250, 6000
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",  # only a user who names a folder gets one
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # its own seven take four minutes to say that a server is away
}


class MlflowClient:
    def __init__(self, options: MlflowOptions) -> None:
        self._tags = options.tags
        self._uri = options.uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
        self._experiment = options.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "runner"
        self.place = f"the experiment {self._experiment} of {self._uri}"

    def create(self, job: Job) -> str:
        self._connect()
        experiment: Any = self._store.get_experiment_by_name(self._experiment)
        self._job, self._run = job, self._store.create_run(experiment.experiment_id, run_name=job.name[:_LONGEST_KEY])
        return self._id

    def reopen(self, job: Job, run_id: str, entries: int) -> bool:
        from mlflow import MlflowException

        self._connect()
        try:
            self._job, self._run = job, self._store.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        if is_there := self._run.info.lifecycle_stage == "active":
            self._store.update_run(run_id, status="RUNNING")
        return is_there

    def _connect(self) -> None:
        os.environ.update(_ENVIRONMENT | os.environ)
        import mlflow

        uri, pictures, lock = self._uri, None, None
        if local := re.fullmatch(r"sqlite:///([^?]+)", uri):
            database = Path(local[1]).expanduser().absolute()
            database.parent.mkdir(parents=True, exist_ok=True)
            uri, pictures = f"sqlite:///{database}", (database.parent / "mlartifacts").as_uri()
            lock = locked(database.with_name(f".{database.name}.lock"))  # two jobs that set it up at once break it
        with lock or nullcontext():
            mlflow.set_tracking_uri(uri)  # a server's artifact store is found through this one
            self._store = mlflow.MlflowClient(uri)
            if not self._store.get_experiment_by_name(self._experiment):
                try:
                    self._store.create_experiment(self._experiment, pictures)
                except mlflow.MlflowException:
                    if not self._store.get_experiment_by_name(self._experiment):  # another job may have made it
                        raise

    @property
    def _id(self) -> str:
        return str(self._run.info.run_id)

    def address(self) -> str:
        uri = self._store.tracking_uri
        if uri.startswith("http"):
            return f"{uri.rstrip('/')}/#/experiments/{self._run.info.experiment_id}/runs/{self._id}"
        return f"run {self._id} in {uri}"

    def send_config(self, config: dict[str, Any]) -> None:
        """A parameter can never change, so a resumed run's new value is the tag `resumed.KEY`."""
        from mlflow.entities import Param

        job, before = self._job, self._run.data
        tags = dict.fromkeys(self._tags, "true") | {"folder": printable(str(job.folder)), "status": "running"}
        tags |= {"sweep": job.sweep} if job.sweep else {}
        with suppress(KeyError, OSError):  # a container's user may have no name
            tags["mlflow.user"] = getpass.getuser()
        new = []
        for key, value in {_key(key): shortened(value, _LONGEST_VALUE) for key, value in _flat(config)}.items():
            if key not in before.params:
                new.append(Param(key, value))
            elif before.params[key] != value or _key(f"resumed.{key}") in before.tags:
                tags[f"resumed.{key}"] = value
        self._store.log_batch(self._id, params=new, tags=_tags(tags), synchronous=True)

    def send_figures(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_key(name), value, int(point.time * 1000), point.step)
            for point in points
            for name, value in point.figures.items()
        ]
        self._store.log_batch(self._id, metrics=metrics, synchronous=True)

    def send_picture(self, picture: Picture) -> None:
        self._store.log_artifact(self._id, str(picture.path))

    def send_summary(self, summary: Figures) -> None:
        texts = {name: value for name, value in summary.items() if isinstance(value, str)}
        final = {f"final/{name}": value for name, value in summary.items() if name not in texts}
        self.send_figures([Point(final, summary.get("steps", 0), time.time())])
        self._store.log_batch(self._id, tags=_tags(texts), synchronous=True)

    def close(self, status: str) -> None:
        self._store.set_terminated(self._id, _STATUSES.get(status, "KILLED"))
        self._store.set_tag(self._id, "status", status, synchronous=True)


def _flat(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Keys and values as they are typed on the command line."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, shown(value)


def _key(name: str) -> str:
    """MLflow takes few signs in a name, and it must be a plain relative path too."""
    return posixpath.normpath(re.sub(r"[^\w.\- /]", "_", name)[:_LONGEST_KEY]).lstrip("./") or "_"


def _tags(tags: dict[str, str]) -> list[Any]:
    from mlflow.entities import RunTag

    return [RunTag(_key(key), shortened(value, _LONGEST_VALUE)) for key, value in tags.items()]
