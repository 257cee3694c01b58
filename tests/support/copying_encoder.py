"""Models whose encoder only copies. A medium that holds some tokens' embeddings must act exactly as those tokens."""

import numpy as np
from msgspec import structs
from safetensors.torch import load_file

from firstlight.config.spec import EncoderSpec
from firstlight.frontend.media.processor import new_medium
from firstlight.kernels.transfers import upload
from firstlight.models.decoder import Decoder
from firstlight.models.qwen3_5 import Qwen3_5
from tests.support.engine import job

SLOT = 1  # the token that stands for each row of every medium
pieces = []  # the key of each piece's medium, as they are encoded


class Copying:
    def encode(self, medium):
        """A row at a time. It raises at an infinite one."""
        rows = np.frombuffer(medium.data, medium.dtype).reshape(medium.shape)
        for row in rows:
            if np.isinf(row).any():
                raise MemoryError("no room for the pixels")
            pieces.append(medium.key)
            yield medium.multiplies // len(rows)
        return upload(rows.copy(), self.backend.kernels.device)


class CopyingDecoder(Copying, Decoder):
    pass


class CopyingQwen3_5(Copying, Qwen3_5):
    def __init__(self, backend, spec):
        super().__init__(backend, structs.replace(spec, encoder=None))  # which would be a tower


class AttendingDecoder(CopyingDecoder):
    """Adds the first row of a sequence's encoding to each of its embeddings."""

    def forward(self, x, step):
        def attend(x):
            for rows, encoding in step.encodings:
                x[rows].add_(encoding[0])

        self.backend.kernels.call_out(attend, x)
        return super().forward(x, step)


def with_encoder(config, *, is_attended_to=False, cache_bytes=2**20):
    name = "AttendingDecoder" if is_attended_to else f"Copying{config.spec.model_class.partition(':')[2]}"
    encoder = EncoderSpec(("image",), "", ("visual.",), 0, 0, 0, 16, None, {}, is_attended_to)
    spec = structs.replace(config.spec, encoder=encoder, model_class=f"{__name__}:{name}")
    memory = structs.replace(config.memory, encoding_bytes=cache_bytes, idle_encoding_bytes=cache_bytes)
    return structs.replace(config, spec=spec, memory=memory)


def embeddings_of(folder):
    tensors = {name: values for path in folder.glob("*.safetensors") for name, values in load_file(path).items()}
    return next(values.float().numpy() for name, values in tensors.items() if name.endswith("embed_tokens.weight"))


def medium_of(rows, start=0, *, multiplies=1000, **changes):
    medium = new_medium("image", rows, num_tokens=len(rows), multiplies=multiplies, encoded_bytes=rows.nbytes)
    return structs.replace(medium, start=start, **changes)


def job_with_media(embeddings, prompt, spans, job_id=0, *, multiplies=1000, **settings):
    """The same to a model as `prompt`, but with these runs of it, each a start and an end, as media."""
    media = [medium_of(embeddings[prompt[start:end]], start, multiplies=multiplies) for start, end in spans]
    slots = {position for span in spans for position in range(*span)}
    return job([SLOT if i in slots else token for i, token in enumerate(prompt)], job_id, media=media, **settings)
