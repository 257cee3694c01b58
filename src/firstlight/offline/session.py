"""A running model, and what every Python way in can do with one."""

import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self

from firstlight.config.catalogue import for_llm
from firstlight.config.vllm_config import ModelConfig, VllmConfig
from firstlight.diagnose.report import Report
from firstlight.engine.replicas import open_engine
from firstlight.exceptions import FirstlightError
from firstlight.frontend.frontend import Frontend
from firstlight.frontend.model_info import ModelInfo
from firstlight.log import show_logs


class Session:
    """The engine's processes end when it is closed or dropped."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        show_logs()
        self.report = Report()
        self.report.options = options
        checked = for_llm(options)
        self.report.aim_at(checked.report_file)
        engine = open_engine(checked)
        self.close = weakref.finalize(self, engine.close)
        self.report.startup = engine.startup
        try:
            self.frontend = Frontend(ModelInfo(checked), engine)
            self.frontend.announce()
        except BaseException as error:
            self.close()
            if isinstance(error, FirstlightError):
                self.report.save(error)
            raise


class Loaded:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._frontend, self._report = session.frontend, session.report
        self._request_ids = itertools.count()

    @property
    def vllm_config(self) -> VllmConfig:
        return VllmConfig.of(self._frontend.config)

    @property
    def model_config(self) -> ModelConfig:
        return self.vllm_config.model_config

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as a transformers object. It needs transformers to be installed."""
        return self._frontend.prompts.require_tokenizer("get_tokenizer").for_transformers()

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Blocking(Loaded):
    """`AsyncLLM` has the same methods as coroutines."""

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """No later request reads what an earlier one has cached. It always succeeds, and running requests go on."""
        self._frontend.engine.reset_prefix_cache()
        return True

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Levels 1 and 2 give back all the engine's memory, and 0 only pauses it.

        Unfinished requests fail (`abort`), finish first (`wait`) or go on after waking (`keep`).
        """
        self._frontend.engine.sleep.begin(level, mode)

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Loads the model again. With `tags`, only once both `weights` and `kv_cache` have been named."""
        return self._frontend.engine.sleep.end(tags)

    def is_sleeping(self) -> bool:
        return self._frontend.engine.sleep.is_sleeping
