"""A GGUF file in the place of a checkpoint's config.json, quantization settings and safetensors."""

from firstlight.config.checkpoint import Rename
from firstlight.config.declare import flag
from firstlight.config.gguf.parts import Gguf
from firstlight.config.gguf.settings import read_config
from firstlight.config.gguf.tensors import GgufTensors
from firstlight.config.model_config import ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.quantization import Quantization, read_quantization, settle_products
from firstlight.config.quantization.settings import wants_integers
from firstlight.config.source import OnDownload, Source
from firstlight.config.weights import Weights
from firstlight.exceptions import OptionError
from firstlight.log import quote


class GgufModel:
    def __init__(self, source: Source, gguf: Gguf, options: EngineOptions) -> None:
        self._source, self._gguf, self._options = source, gguf, options
        self.config = read_config(gguf)
        self._tensors = GgufTensors(gguf)
        formats = " and ".join(format.name for format in self._tensors.quantized_formats)
        if options.model_impl == "transformers":
            raise _does_not_fit(options, "model_impl", "a GGUF file")
        if options.load_format == "safetensors":
            raise _does_not_fit(options, "load_format", "a GGUF file")
        asked = None if options.quantization == "gguf" else options.quantization
        if formats and asked:
            raise _does_not_fit(options, "quantization", f"a GGUF file in {formats}")
        self.quantization: Quantization | None = (
            self._tensors.quantization(integer=True) if formats else read_quantization(ModelConfig({}), None, asked)
        )

    @classmethod
    def find(cls, source: Source, options: EngineOptions) -> "GgufModel | None":
        if source.gguf is not None:
            return cls(source, source.gguf, options)
        for option in ("quantization", "load_format"):
            if getattr(options, option) == "gguf":
                raise _does_not_fit(options, option, "not a GGUF file", "name a .gguf file or `org/repo:Q4_K_M`, or ")
        return None

    def settle_products(self, *, on_gpu: bool) -> Quantization | None:
        asked = self._options.integer_products
        if not self._tensors.quantized_formats:
            return settle_products(self.quantization, asked, on_gpu=on_gpu)
        if wants_integers(asked, on_gpu=on_gpu, by_default=True):
            return self.quantization
        self._tensors.warn_of_widening()
        return self._tensors.quantization(integer=False)

    def describe_weights(self, quantization: Quantization | None, rename: Rename) -> Weights:
        """From the headers, for counting bytes before a download."""
        return self._weights(quantization, rename, downloaded=False)

    def find_weights(
        self, quantization: Quantization | None, rename: Rename, on_download: OnDownload | None = None
    ) -> Weights:
        self._source.fetch(self._gguf.headers, on_download)
        return self._weights(quantization, rename, downloaded=True)

    def _weights(self, quantization: Quantization | None, rename: Rename, *, downloaded: bool) -> Weights:
        integer = quantization is not None and any(scheme.integer for scheme in quantization.schemes)
        found = self._tensors.locate(self.config["head_dim"], integer=integer, downloaded=downloaded)
        return Weights({own: stored for name, stored in found.items() if (own := rename(name))}, quantization)


def _does_not_fit(options: EngineOptions, option: str, what: str, other_fix: str = "") -> OptionError:
    name = f"`{flag(option)}`"
    message = f"{name} is {getattr(options, option)}, and {quote(options.model)} is {what}"
    return OptionError(message, hint=f"{other_fix}leave {name} out")
