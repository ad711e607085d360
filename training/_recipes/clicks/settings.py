"""What `aionet config clicks` prints."""

from collections import Counter
from dataclasses import dataclass

from training._errors import InputError
from training._recipes.settings import setting
from training.sources.timesplit._notation import MINUTES_A_DAY, expand_ranges

_MAX_MINUTES = 366 * MINUTES_A_DAY

# What describes the user's logs, and has no meaning for the flights.
_OF_LOGS = (
    "slots",
    "label",
    "float_slots",
    "unused_slots",
    "data_converter",
    "data_donefile",
    "filename_prefix",
    "storage_options_file",
    "split_interval",
)


@dataclass(frozen=True)
class ClickSettings:
    data_path: str = setting(
        "", "A partition's folder or URL, as in logs/%Y%m%d/%H%M. Empty: the flights of 2013."
    )
    slots: tuple[str, ...] = setting(
        (), 'The slots of a line, in order. "1-26" stands for 26 of them.', fixed=True
    )
    label: str = setting("click", "The slot to predict, which holds one 0 or 1.", fixed=True)
    float_slots: tuple[str, ...] = setting((), "The slots that hold floats, not ids.", fixed=True)
    unused_slots: tuple[str, ...] = setting(
        (), "Slots that the model must not see, such as other outcomes.", fixed=True
    )
    data_converter: str = setting("", "A shell command that turns a file into MultiSlot lines.")
    data_donefile: str = setting(
        "", "The file that marks a partition as whole. Empty: to.hadoop.done in its folder."
    )
    filename_prefix: str = setting("", "Only files whose names begin with this are read.")
    storage_options_file: str = setting(
        "", "A TOML file of fsspec's options, such as endpoint_url. Only its name is stored."
    )
    split_interval: int = setting(
        MINUTES_A_DAY, "The minutes of one partition.", at_least=1, at_most=MINUTES_A_DAY
    )
    streaming: bool = setting(False, "Read each window twice, and never hold it in memory.")
    begin_time: str = setting(
        "", "When the first window begins: YYYYMMDD or YYYYMMDDHHMM.", fixed=True
    )
    time_window_min: int = setting(
        0,
        "The minutes of one window, which is an epoch. 0: one partition.",
        fixed=True,
        at_least=0,
        at_most=_MAX_MINUTES,
    )
    windows: int = setting(
        0, "The run ends after this many. 0: at the end of the flights.", at_least=0
    )
    score_from: str = setting(
        "", "The result leaves out earlier windows. Empty: the first, or January of the flights."
    )
    timeout: float = setting(
        0.0, "The seconds that a window may take to land and load. 0: no limit.", at_least=0
    )
    buckets: int = setting(
        1 << 16, "The embeddings that all ids are hashed into.", fixed=True, at_least=1
    )
    embedding_dim: int = setting(
        2, "The width of the vectors that pair slots. 0: a linear model.", fixed=True, at_least=0
    )
    batch_size: int = setting(64, "The rows of one step, on each rank.", at_least=1)
    learning_rate: float = setting(1.5e-3, "Adam's step size.", fixed=True, above=0)
    seed: int = setting(0, "Seeds the first weights.", at_least=0)

    @property
    def dtypes(self) -> dict[str, str]:
        """Each slot's type, in the order of a line."""
        names, floats = expand_ranges(self.slots), set(expand_ranges(self.float_slots))
        return {name: "float" if name in floats else "uint64" for name in names}

    @property
    def features(self) -> list[str]:
        hidden = {self.label, *expand_ranges(self.unused_slots)}
        return [name for name in self.dtypes if name not in hidden]

    def check(self) -> None:
        """Refuse settings that do not fit together."""
        if self.data_path:
            self._check_logs()
            return
        for key in _OF_LOGS:
            if getattr(self, key) != getattr(ClickSettings, key):
                raise InputError(f"{key} describes logs of your own, so set data_path too.")

    def _check_logs(self) -> None:
        if missing := [key for key in ("slots", "begin_time", "windows") if not getattr(self, key)]:
            raise InputError(
                f"with a data_path, set {' and '.join(missing)} too. See `aionet config clicks`."
            )
        names = Counter(expand_ranges(self.slots))
        if twice := [name for name, times in names.items() if times > 1]:
            raise InputError(f"slots has {twice[0]!r} twice. Give each slot its own name.")
        named = {
            "label": [self.label],
            "float_slots": expand_ranges(self.float_slots),
            "unused_slots": expand_ranges(self.unused_slots),
        }
        for key, wanted in named.items():
            if unknown := [name for name in wanted if name not in names]:
                raise InputError(f"{key} names {unknown[0]!r}, which slots lacks. Correct either.")
        if not self.features:
            raise InputError("slots leaves nothing to predict from. List every slot of a line.")
