"""The one process that talks to Ray. Its argument is the descriptor of its socket to the front.

It owns the hosts, so Ray ends them when it ends, and it ends with the front.
"""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

import psutil

from firstlight.engine.ray.placement import Node
from firstlight.engine.ray.wire import Hire, HireAll, Hired, Line, ListNodes, Nodes, Refusal, ToDriver
from firstlight.exceptions import FirstlightError, InstallationError, OptionError, ResourceError
from firstlight.extras import pip_install
from firstlight.log import printable, quote
from firstlight.version import __version__

_CONNECT_S = 5
_HIRE_S = 90  # a node's first worker may import from a slow disk
_NO_CLUSTER = "start one with `ray start --head`, or leave out `--distributed-executor-backend ray` for one machine"


class Actor:
    """Ray sends a class of `__main__` by value, so this runs even on a node without firstlight."""

    def open(self, version: str, key: bytes, environment: dict[str, str]) -> tuple[str, int] | str:
        """The host's address, or else what is installed there."""
        try:
            from firstlight.version import __version__ as found

            if found != version:
                return f"{sys.executable} has firstlight {found}"
            from firstlight.engine.ray.host import open_host
        except ImportError as error:
            return f"{sys.executable} cannot import it: {error}"
        import ray

        return open_host(ray.util.get_node_ip_address(), key, environment)


class _Driver:
    def __init__(self) -> None:
        _check_cluster(os.environ.get("RAY_ADDRESS", ""))
        try:
            import ray
        except Exception as error:
            hint = f"run `{pip_install('--force-reinstall', 'ray')}`"
            raise InstallationError("Ray cannot be imported", note=_last_line(error), hint=hint) from None
        try:
            ray.init("auto", log_to_driver=False)
        except Exception as error:
            hint = "check that `ray status` works here, with the cluster's versions of Ray and Python and its token"
            note = printable(str(error.__cause__ or error))[:500]
            raise ResourceError("cannot join the Ray cluster", note=note, hint=hint) from None
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Ray has set its own
        self._ray = ray
        self._actor_class = ray.remote(Actor)
        self._actors: dict[int, Any] = {}

    def answer(self, request: ToDriver) -> Nodes | Hired:
        if isinstance(request, ListNodes):
            for number in self._actors.keys() & request.dismissed:
                self._ray.kill(self._actors.pop(number))
            return Nodes(self._list_nodes())
        openings = [self._start(hire, request) for hire in request.hires]
        deadline = time.monotonic() + _HIRE_S
        return Hired([self._await(*each, deadline) for each in zip(request.hires, openings, strict=True)])

    def _list_nodes(self) -> list[Node]:
        from ray._private.state import available_resources_per_node  # a developer API, with no public twin

        def counts(resources: dict[str, float]) -> dict[str, int]:
            return {name: int(resources.get(name, 0)) for name in ("CPU", "GPU")}

        free = available_resources_per_node()
        nodes = [
            Node(node_id, node["NodeManagerAddress"], counts(node["Resources"]), counts(free.get(node_id, {})))
            for node in self._ray.nodes()
            if node["Alive"] and (node_id := node["NodeID"])
        ]
        here = self._ray.get_runtime_context().get_node_id()
        return sorted(nodes, key=lambda node: (node.id != here, node.address))

    def _start(self, hire: Hire, request: HireAll) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        there = NodeAffinitySchedulingStrategy(hire.node.id, soft=False)
        placed = self._actor_class.options(num_cpus=hire.num_cpus, num_gpus=hire.num_gpus, scheduling_strategy=there)
        actor = self._actors[hire.number] = placed.remote()
        return actor.open.remote(__version__, request.key, request.environment)

    def _await(self, hire: Hire, opening: Any, deadline: float) -> tuple[str, int]:
        node = hire.node.address
        try:
            result = self._ray.get(opening, timeout=max(0.1, deadline - time.monotonic()))
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), FirstlightError):
                raise Refusal.of(cause).as_error(f"on node {node}, ") from None
            raise ResourceError(
                f"Ray did not start an actor on node {node}",
                note=f"it had {_HIRE_S} s" if isinstance(error, TimeoutError) else _last_line(error),
                hint="see `ray status`, and Ray's logs on that node",
            ) from None
        if isinstance(result, str):
            hint = "install the same wheel or commit as here, in the environment where `ray start` was run"
            raise InstallationError(f"node {node} lacks firstlight {__version__}", note=printable(result), hint=hint)
        return result[0], result[1]


def _check_cluster(address: str) -> None:
    """Ray itself would try for minutes."""
    if address not in ("", "auto"):
        try:
            parts = urlsplit(f"//{address}")
            if "://" in address or not parts.port:
                raise ValueError
            socket.create_connection((parts.hostname, parts.port), _CONNECT_S).close()
        except ValueError:
            hint = "give the head's address, such as 10.0.0.1:6379, and run firstlight on one of the cluster's nodes"
            raise OptionError(f"RAY_ADDRESS is {quote(address)}, not a host and port", hint=hint) from None
        except OSError as error:
            message = f"no Ray cluster answers at {address}, which RAY_ADDRESS names"
            raise ResourceError(message, note=error.strerror or str(error), hint=_NO_CLUSTER) from None
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        hint = f"join one with `ray start --address HEAD:6379`, {_NO_CLUSTER}"
        raise ResourceError("this machine is no node of a Ray cluster", note="no raylet runs here", hint=hint)


def _last_line(error: Exception) -> str:
    return printable(str(error).strip().rpartition("\n")[2])[:300]


def _listen(channel: Line[ToDriver], inbox: SimpleQueue[ToDriver]) -> None:
    while request := channel.receive():
        inbox.put(request)
    os._exit(0)


def _watch(parent: int) -> None:
    """A fork of the front can keep its socket open."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the front drains its requests, and we end with it
    channel = Line[ToDriver](socket.socket(fileno=int(sys.argv[1])), ToDriver)
    inbox: SimpleQueue[ToDriver] = SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    threading.Thread(target=_watch, args=(os.getppid(),), daemon=True).start()
    driver = None
    while True:
        try:
            driver = driver or _Driver()
            channel.send(driver.answer(inbox.get()))
        except FirstlightError as error:
            channel.send(Refusal.of(error))
            if driver is None:
                os._exit(1)
        except Exception:
            traceback.print_exc()
            os._exit(1)


if __name__ == "__main__":
    main()
