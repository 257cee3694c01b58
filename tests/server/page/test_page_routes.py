"""The page's routes before a model is ready, with no engine behind them."""

import asyncio
import json
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from firstlight.config.server_options import ServerOptions
from firstlight.exceptions import ModelError
from firstlight.server import page
from firstlight.server.app import App
from firstlight.server.page.routes import Page
from firstlight.server.status import Status
from firstlight.startup import Startup

STATIC = Path(page.__file__).with_name("static")
KEY = "s3cret"


class Front:
    def __init__(self, **options):
        options, self.startup = ServerOptions(**options), Startup()
        self.status = Status(SimpleNamespace(startup=self.startup, failure=None))
        self.app = App(options, self.status, [])
        self.app.add_probes(Page("private/name", self.status, self.startup).routes(options.path_prefix))

    async def ask(self, target, key=""):
        path, _, query = target.partition("?")
        scope = {"type": "http", "method": "GET", "path": path, "query_string": query.encode()}
        sent = []

        async def send(message):
            sent.append(message)

        await self.app.asgi(scope | {"headers": [(b"x-api-key", key.encode())]}, None, send)
        headers = {name.decode(): value.decode() for name, value in sent[0]["headers"]}
        return SimpleNamespace(status=sent[0]["status"], headers=headers, text=sent[1]["body"].decode())

    def get(self, target, key=""):
        return asyncio.run(self.ask(target, key))


def links_of(text):
    return re.findall(r'(?:src|href)="([^"#]+)"', text)


def test_every_file_that_the_page_names_is_served_while_loading_without_a_key_or_a_log_line(caplog):
    caplog.set_level(logging.INFO, "firstlight")
    front = Front(api_key=[KEY], disable_uvicorn_access_log=False)
    index = front.get("/")
    assert "default-src 'none'" in index.headers["content-security-policy"]
    names, seen = [link.removeprefix("./page/") for link in links_of(index.text)], set()
    for name in names:
        if name not in seen:
            seen.add(name)
            reply = front.get(f"/page/{name}")
            assert (reply.status, reply.text) == (200, (STATIC / name).read_text())
            names += re.findall(r'^import .* from "\./(.+)";$', reply.text, re.MULTILINE)
    assert seen == {file.name for file in STATIC.iterdir()} - {"index.html", "marked-licence.txt"}
    assert (front.get("/page/state").status, caplog.text) == (200, "")
    for path in ("/page/", "/page/../routes.py", "/page/state/", "/v1/models"):
        assert front.get(path).status == 401
    assert len(caplog.records) == 4


def test_no_script_of_ours_turns_a_string_into_markup():
    sinks = r"innerHTML|outerHTML|insertAdjacentHTML|setHTML|DOMParser|ContextualFragment|document\.write|marked\.parse"
    ours = [file for file in STATIC.glob("*.js") if file.name != "marked.js"]
    assert len(ours) > 5
    assert [file.name for file in ours if re.search(sinks, file.read_text())] == []


@pytest.mark.parametrize("given", ["/llm", "llm/", "/page", '/a b/"><script>'])
def test_under_a_root_path_it_works_whether_or_not_the_proxy_strips_the_prefix(given):
    front, prefix = Front(root_path=given), "/" + given.strip("/")
    (index,) = {front.get(path).text for path in ("/", prefix, f"{prefix}/")}
    assert {link.rpartition("/page/")[0] for link in links_of(index)} == {
        prefix.replace(" ", "%20").replace('"><script>', "%22%3E%3Cscript%3E")
    }
    assert [front.get(f"{start}/page/app.js").status for start in ("", prefix)] == [200, 200]


def test_without_the_key_the_state_says_what_health_does_and_no_more():
    front = Front(api_key=[KEY])
    front.startup.advance("loading", 1, 4)
    told = json.loads(front.get("/page/state", KEY).text)
    assert (told["phase"], told["progress"], told["name"]) == ("loading", 0.25, "private/name")
    assert list(told["phase_seconds"]) == ["checking"]
    front.status.start_failure = ModelError("/private/file is cut short")
    assert "/private/file" in front.get("/page/state", KEY).text
    for wrong in ("", "s3cre"):
        text = front.get("/page/state", wrong).text
        assert json.loads(text) == json.loads(front.get("/health").text) | {"locked": True}
        assert "private" not in text


def test_a_waiting_request_hears_of_a_failure_and_none_waits_after_it():
    front = Front()

    async def follow():
        waiting = asyncio.create_task(front.ask("/page/state?phase=checking"))
        await asyncio.sleep(0)
        assert not waiting.done()
        front.status.start_failure = ModelError("no", hint="yes")
        told = json.loads((await waiting).text)
        assert (told["phase"], told["error"]["message"], told["exit_status"]) == ("failed", "no\nhint: yes", 3)
        again = asyncio.create_task(front.ask("/page/state?phase=failed"))
        await asyncio.sleep(0)
        assert again.done()

    asyncio.run(follow())
