"""Runs a list of prompts to their end, with a progress bar."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from copy import copy
from functools import partial
from numbers import Integral
from queue import SimpleQueue
from typing import Any

from tqdm.auto import tqdm

from firstlight.exceptions import EngineError, FirstlightError, ValidationError
from firstlight.frontend.generation import Choice, Generation, Output
from firstlight.frontend.prompts import in_prompt
from firstlight.inputs import PromptType
from firstlight.offline.session import Blocking

Progress = bool | Callable[..., Any]


class Running(Blocking):
    def _run_all(
        self, prepared: Iterable[Generation | FirstlightError], progress: Progress, raise_errors: bool
    ) -> list[Generation | FirstlightError]:
        """The same items, once they have run. One that failed is replaced by its error."""
        items: list[Generation | FirstlightError] = []
        for item in prepared:
            if raise_errors and isinstance(item, FirstlightError):
                raise copy(item)  # one that this frame held would keep the `LLM` alive, in a cycle
            items.append(item)
        places = {item: index for index, item in enumerate(items) if isinstance(item, Generation)}
        with closing(self._finished_choices(list(places), progress)) as choices:
            for choice in choices:
                if choice.output.error is not None:
                    if failure := self._frontend.engine.failure:  # it holds the class, the kind and the fix
                        self._report.save(failure)
                        if raise_errors:
                            raise copy(failure)
                    index = places[choice.generation]
                    items[index] = error = in_prompt(choice.output.error, index, len(items))
                    if raise_errors:
                        raise copy(error)
        return items

    def _finished_choices(self, generations: list[Generation], progress: Progress) -> Generator[Choice, None, None]:
        if self.is_sleeping():
            raise EngineError("the engine is asleep", hint="call `wake_up()` first")
        finished: SimpleQueue[Choice] = SimpleQueue()

        def listen(choice: Choice, delta: Output) -> None:
            if delta.finish_reason:
                finished.put(choice)

        total, num_tokens = sum(len(generation.choices) for generation in generations), 0
        title = "Pooling" if self._frontend.config.spec.pooling else "Generating"
        new_bar = progress if callable(progress) else partial(tqdm, disable=not progress)
        try:
            self._frontend.submit(generations, listen)
            with new_bar(total=total, desc=title, unit="seq", dynamic_ncols=True) as bar:
                for _ in range(total):
                    choice = finished.get()
                    yield choice
                    if num_tokens := num_tokens + len(choice.output.token_ids):
                        bar.set_postfix_str(f"{num_tokens} tokens out", refresh=False)
                    bar.update()
        finally:
            self._frontend.abort(generations)  # what is left after an error or Ctrl-C


def as_prompts(prompts: PromptType | Sequence[PromptType]) -> Sequence[object]:
    many = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    return [many] if many and isinstance(many[0], Integral) else many


def one_each(name: str, given: object, count: int) -> Sequence[Any]:
    items = list(given) if isinstance(given, Iterable) else [given] * count
    if len(items) != count:
        raise ValidationError(f"`{name}` has {len(items)} items for {count} prompts", param=name)
    return items
