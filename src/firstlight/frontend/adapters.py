"""The adapters that Python callers name by a `LoRARequest`."""

import threading
from collections import OrderedDict
from weakref import WeakValueDictionary

from firstlight.config.adapters import AdapterLimits
from firstlight.exceptions import ModelError, ResourceError, ValidationError
from firstlight.frontend.model_info import ModelInfo
from firstlight.frontend.peft import read_adapter, stamps_of
from firstlight.log import quote
from firstlight.lora.request import LoRARequest
from firstlight.plan import Adapter

_Name = tuple[int, str]


class AdapterCache:
    """Keeps those that a request still holds, and the latest `--max-cpu-loras`. Safe to call from any thread."""

    def __init__(self, info: ModelInfo, limits: AdapterLimits | None) -> None:
        self._info, self._limits = info, limits
        self._lock = threading.Lock()
        self._alive: WeakValueDictionary[_Name, Adapter] = WeakValueDictionary()
        self._recent: OrderedDict[_Name, Adapter] = OrderedDict()
        self._stamps: dict[_Name, object] = {}  # of the files, when they were read

    def get(self, request: object) -> Adapter | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise ValidationError(f"`lora_request` must be a LoRARequest, not {quote(request)}", param="lora_request")
        if self._limits is None:
            hint = "start with `enable_lora=True`"
            raise ValidationError("`lora_request` names an adapter, and LoRA is off", param="lora_request", hint=hint)
        name = request.lora_int_id, request.lora_path
        with self._lock:
            adapter = self._alive.get(name)
            if adapter is None or (request.load_inplace and self._stamps[name] != stamps_of(request.lora_path)):
                stamps = stamps_of(request.lora_path)
                self._alive[name] = adapter = self._read(request)
                self._stamps = {each: self._stamps.get(each) for each in self._alive} | {name: stamps}
            self._recent[name] = adapter
            self._recent.move_to_end(name)
            if len(self._recent) > self._limits.num_kept:
                self._recent.popitem(last=False)
        return adapter

    def _read(self, request: LoRARequest) -> Adapter:
        try:
            return read_adapter(request.lora_name, request.lora_path, self._info.model, self._info.options)
        except (ModelError, ResourceError) as error:
            raise ValidationError(error.message, param="lora_request", note=error.note, hint=error.hint) from None
