"""Reads a report's data from a record's file or from a running job."""

import dataclasses
import json
import urllib.parse
from typing import Any

from ... import _native
from ..._authoring.client import Job
from ..._support.command import UserError
from .content import SUMMARY_STEPS, Report, compose, failure_notice


class RecordSource:
    def __init__(self, path: str) -> None:
        self._path = path

    def read(self) -> Report:
        try:
            return compose(**json.loads(_native.record_report(self._path)))
        except (RuntimeError, UnicodeError) as error:
            raise UserError(str(error)) from None


class JobSource(Job):
    """It stays with the run and the model that it read first."""

    def __init__(self, url: str, number: int | None) -> None:
        try:
            super().__init__(url)
        except UserError as error:
            raise _reworded(error) from None
        in_url = urllib.parse.parse_qs(url.partition("#")[0].partition("?")[2]).get("model", [None])[0]
        self._number = in_url if number is None else str(number)
        self._run: str | None = None
        self._last: Report | None = None

    def read(self) -> Report:
        try:
            try:
                self._last = self._read_model()
            except UserError:
                if self._last is None:
                    raise
                # The model may have ended between two requests, which the list of models then says.
                self._last = self._read_model()
        except UserError as error:
            raise _reworded(error) from None
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
            raise UserError(f"the answers from {self.url} are not those of this release of bucketline") from None
        return self._last

    def _read_model(self) -> Report:
        model = self._find(self._ask("GET", "models"))
        if model["ended"] and not model["record"]:
            if self._last is None:
                raise UserError(f"the job is done with that model. {model['failure'] or 'Report on its record.'}")
            ending = failure_notice(model["failure"]) if model["failure"] else "The job is done with this model."
            return dataclasses.replace(self._last, notices=[ending], is_final=True)
        route = f"models/{int(model['number'])}"
        summary = self._ask("GET", f"{route}/summary")
        plan = self._ask("GET", f"{route}/plan?version={int(summary['plan_version'])}")
        history = self._ask("GET", f"{route}/history?last={SUMMARY_STEPS}")
        report = compose(model, summary, self._ask("GET", f"{route}/status"), plan, history)
        # A viewer shows its record as it was when it started.
        return dataclasses.replace(report, is_final=True) if model["record"] else report

    def _find(self, models: list[dict[str, Any]]) -> dict[str, Any]:
        if not models:
            raise UserError("the job has not wrapped a model yet")
        if self._number is None:
            best = min(models, key=lambda model: (model["ended"], model["last_step"] is None))
            self._number = str(best["number"])
        self._run = self._run or models[0]["run"]
        if models[0]["run"] != self._run:
            raise UserError(f"another run now answers at {self.url}; start the report again to follow that one")
        for model in models:
            if str(model["number"]) == self._number:
                return model
        listed = ", ".join(f"{model['number']} ({model['name']})" for model in models)
        raise UserError(f"the job has no model {self._number}; it has {listed}")


def _reworded(error: UserError) -> UserError:
    """The policy commands take the address as an option, and this one does not."""
    return UserError(str(error).replace(" as --url", ""))
