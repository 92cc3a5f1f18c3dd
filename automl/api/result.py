"""What the public functions return: views of a stored run and of a stored sweep."""

import html
import io
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from automl.errors import InputError, did_you_mean
from automl.reporting.terminal import print_result
from automl.runs.folder import read_episodes, read_policy, read_result
from automl.runs.model_card import SOURCE_FILE
from automl.runs.result import MODEL_FOLDER, REPORT_FILE
from automl.runs.storage.locations import open_store
from automl.runs.storage.store import MemoryStore, Store
from automl.sweeping.results import read_sweep
from automl.sweeping.terminal import print_sweep, sweep_summary

if TYPE_CHECKING:
    import pandas
    from torch import nn


class _StoredResult(ABC):
    """What runs and sweeps share: a location, a report as text, and one as HTML."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def location(self) -> str | None:
        """Where the files are.

        Returns:
            A folder or a URI; None if the call was not given an `out`.
        """
        return None if isinstance(self._store, MemoryStore) else self._store.location

    @abstractmethod
    def _print(self, console: Console) -> None: ...

    def __str__(self) -> str:
        text = io.StringIO()
        self._print(Console(file=text, width=100, force_jupyter=False))
        return text.getvalue()

    def _repr_html_(self) -> str:
        page = html.escape((self._store.read(REPORT_FILE) or b"").decode())
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:50em;border:0"></iframe>'


class Result(_StoredResult):
    """A finished run. `search`, `apply`, `train`, `demo` and `report` return one.

    Printing it gives the report, and a notebook shows the HTML one. Do not make one directly.
    """

    def __init__(self, store: Store, get_model: Callable[[], "nn.Module"]) -> None:
        super().__init__(store)
        self._result, self._get_model = read_result(store), get_model

    @cached_property
    def model(self) -> "nn.Module":
        """The delivered model.

        Returns:
            A trainable module, on the CPU and in eval mode.

        Raises:
            InputError: `report` opened the run, and the class is your own. Use `load`.
        """
        from automl.export.hf.folder import for_its_user

        return for_its_user(self._get_model())

    @property
    def summary(self) -> dict[str, Any]:
        """Every figure of the report.

        Returns:
            The content of result.json.
        """
        return self._result.model_dump(mode="json")

    @property
    def policy(self) -> dict[str, Any] | None:
        """The delivered model's policy, which `apply` takes.

        Returns:
            The content of policy.json; None after `train`.

        Raises:
            AutomlError: The run's file cannot be read.
        """
        policy = read_policy(self._store)
        return None if policy is None else policy.model_dump(mode="json")

    @cached_property
    def episodes(self) -> "pandas.DataFrame":
        """The search's history.

        Returns:
            A row for each episode: `episode`, `reward`, `score`, `divergence`, `values`, `error`,
            and a column for each cost. Empty if there was no search.

        Raises:
            AutomlError: The run's file cannot be read.
        """
        import pandas

        figures = ["episode", "reward", "score", "divergence", "values", "error"]
        episodes = read_episodes(self._store)
        rows = [{name: getattr(each, name) for name in figures} | each.cost for each in episodes]
        return pandas.DataFrame(rows, columns=None if rows else figures)

    @cached_property
    def front(self) -> "pandas.DataFrame":
        """The trade-off front: the screened policies that none beats in both cost and divergence.

        Returns:
            A row for each policy, by name, the cheapest first. `apply` takes any row's `ratios`.
        """
        import pandas

        rows = [point.model_dump(exclude={"cost"}) | point.cost for point in self._result.front]
        return pandas.DataFrame(rows, columns=None if rows else ["name"]).set_index("name")

    def _print(self, console: Console) -> None:
        print_result(console, self._result)

    def __repr__(self) -> str:
        return f"<Result of {self._result.command} {self._result.name!r} in {self._store.location}>"


class SweepResult(_StoredResult):
    """A finished sweep, which `sweep` returns.

    Printing it gives the table, and a notebook shows the trade-off curve. Do not make one directly.
    """

    def __init__(
        self, store: Store, original: "nn.Module | None" = None, *, trust_code: bool = False
    ) -> None:
        super().__init__(store)
        self._stored, self._original, self._trust_code = read_sweep(store), original, trust_code

    @property
    def summary(self) -> dict[str, Any]:
        """Every figure of the sweep.

        Returns:
            What `automl sweep --json` prints.

        Raises:
            AutomlError: The sweep's files cannot be read.
        """
        return sweep_summary(self._store)

    @cached_property
    def table(self) -> "pandas.DataFrame":
        """The trials.

        Returns:
            A row for each trial, with the columns of trials.csv.

        Raises:
            AutomlError: The sweep's files cannot be read.
        """
        import pandas

        return pandas.DataFrame(self.summary["trials"])

    @property
    def front(self) -> "pandas.DataFrame":
        """The trials on the trade-off curve.

        Returns:
            Those rows of `table`, the cheapest first.

        Raises:
            AutomlError: The sweep's files cannot be read.
        """
        return self.table[self.table["on_front"]].sort_values(self._stored.record.measure)

    def trial(self, name: str) -> Result:
        """Opens a finished trial.

        Args:
            name: Its name, from the `trial` column of `table`.

        Returns:
            Its run, with its model, policy and episodes.

        Raises:
            InputError: There is no such trial, or it did not finish.
        """
        trials = {each.trial.name: each for each in self._stored.trials}
        if name not in trials:
            hint = did_you_mean(str(name), trials) or " The table's first column has the names."
            raise InputError(f"The sweep has no trial {name!r}.{hint}")
        trial = trials[name].trial
        if trials[name].result is None:
            reason = f": {trial.error}" if trial.error else ". Choose a finished one."
            raise InputError(f"Trial {name} has no model, as its state is {trial.state}{reason}")
        store = self._store.child(trial.folder)
        return Result(store, partial(self._load_model, store))

    def _load_model(self, store: Store) -> "nn.Module":
        from automl.export.model_folder import load_model_folder

        with tempfile.TemporaryDirectory(prefix="automl-") as folder:
            copy = open_store(folder)
            for name in (*store.names(MODEL_FOLDER), SOURCE_FILE):
                if (content := store.read(name)) is not None:
                    copy.write(name, content)
            return load_model_folder(Path(folder), self._original, self._trust_code)

    def _print(self, console: Console) -> None:
        print_sweep(console, self._store)

    def __repr__(self) -> str:
        return f"<SweepResult of {self._stored.record.name!r} in {self._store.location}>"
