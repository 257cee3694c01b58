"""The scheduler of an encoder, in which every token needs all the others of its prompt."""

from firstlight.scheduler.scheduler import Scheduler, Sketch
from firstlight.scheduler.sequence import Sequence


class WholePromptScheduler(Scheduler):
    """Each prompt takes one step, which must be able to hold the longest. It may overrun the step's time."""

    def _advance(self, sketch: Sketch, sequence: Sequence, most: int) -> None:
        if most and sequence.num_ready <= sketch.tokens:
            super()._advance(sketch, sequence, sequence.num_ready)
