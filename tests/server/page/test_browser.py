"""The page in real Chromium, against real servers of tiny models."""

import base64
import json
import os
import re
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest
from safetensors.torch import load_file

from firstlight.kernels.ladder import usable_rungs
from tests.server.scripted import write_scripted_model
from tests.support import faults
from tests.support.adapters import write_adapter
from tests.support.checkpoints import copy_of, edit_json
from tests.support.media import picture_file, pixels, sound_file
from tests.support.pooling import write_pooling_model
from tests.support.server import launch, serve, wait_until
from tests.support.vibevoice import noise
from tests.support.vision import write_seeing
from tests.support.whisper import as_wav, warble

pytestmark = pytest.mark.full

KEY = "s3cret-schlüssel"
BEARER = {"Authorization": f"Bearer {KEY}".encode()}
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
NAME = f'@it\'s "$HOME" `id` \\ {MARKUP}'
TEMPLATE = """{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}
{%- if messages[-1].content == "refuse" %}{{ raise_exception("not <b>this</b>") }}{% endif %}
{%- if enable_thinking is false %}<think></think>{% elif messages[-1].content == "go on" %}<loop>
{%- else %}<turn>{% endif %}"""
SCRIPT = ["<turn>", "<think>", "Let me", f" see {MARKUP}", "</think>", "It is **sunny**", f". {MARKUP}", "</s>"]
SCRIPT += ["<loop>", " and", " on", " and"]
ANSWER = f"It is **sunny**. {MARKUP}"
HAND_OVER = """(box, name) => {
    const data = new DataTransfer(), Kind = name === "paste" ? ClipboardEvent : DragEvent;
    data.items.add(new File(["x"], `${name}.png`, {type: "image/png"}));
    box.dispatchEvent(new Kind(name, {clipboardData: data, dataTransfer: data, bubbles: true}));
}"""
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}


def expect(locator):
    from playwright import sync_api  # `make test` collects this file without it

    return sync_api.expect(locator)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its fastest rung gives wrong numbers."""
    folder = write_scripted_model(tmp_path_factory.mktemp("scripted"), SCRIPT, TEMPLATE, special=False)
    flags = ["--served-model-name", NAME, "--api-key", KEY, "ascii-key", "--root-path", "/llm"]
    flags += ["--no-disable-uvicorn-access-log", "--enable-log-requests"]
    flags += ["--hf-overrides", '{"max_position_embeddings": 256k}', "--max-num-seqs", "1"]
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), load_file(folder / "model.safetensors"), only="q_proj")
    flags += ["--enable-lora", "--lora-modules", f"tuned={adapter.folder}"]
    env = faults.inject(folder, faults.wrong_numbers, usable_rungs()[0])
    with serve(folder, folder, *flags, env=env) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def unlock(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    return page


@pytest.fixture
def page(server, visit):
    page = unlock(visit(server, "/llm", permissions=["clipboard-read", "clipboard-write"]))
    expect(page.get_by_label("Message")).to_be_focused()
    return page


def send(page, text, *, waits=True):
    """Returns the reply and the request."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(lambda request: request.method == "POST") as sent:
        page.get_by_role("button", name="Send").click()
    reply = page.get_by_role("article", name="Reply").last
    if waits:
        expect(reply.locator("footer")).to_be_attached()
    return reply, sent.value


def answer_with(page, *pieces, end="data: [DONE]\n\n"):
    """For what no tiny model can be made to say."""
    chunks = (json.dumps({"choices": [{"delta": {"content": piece}}]}) for piece in pieces)
    body = "".join(f": waiting\n\ndata: {chunk}\n\n" for chunk in chunks) + end
    page.route("**/chat/completions", lambda route: route.fulfill(body=body), times=1)
    return send(page, "a")[0]


def run_snippets(page, folder):
    """What curl's and Python's print."""
    outputs = []
    for language, command in (("curl", ["sh", "-c"]), ("Python", [sys.executable, "-c"])):
        page.locator("#languages").get_by_text(language).click()
        snippet = page.get_by_role("region", name="Snippet").text_content()
        env = os.environ | {"VLLM_API_KEY": "ascii-key"}
        ran = subprocess.run([*command, snippet], cwd=folder, env=env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        outputs.append(ran.stdout)
    return outputs


def attach(page, name, mime_type, data):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach a file").click()
    chooser.value.set_files({"name": name, "mimeType": mime_type, "buffer": data})
    expect(page.get_by_role("button", name=f"Remove {name}")).to_be_visible()


def ranking_of(reply):
    return [
        (row.locator("span").text_content(), float(row.locator("b").text_content()))
        for row in reply.locator("li").all()
    ]


def test_nothing_shows_without_the_key_and_it_is_kept_nowhere(server, visit):
    urls = []
    page = visit(server, "/llm/", before=lambda page: page.on("request", lambda request: urls.append(request.url)))
    expect(page.get_by_label("API key")).to_be_focused()
    assert server.json("/page/state") == {"phase": "ready", "locked": True}
    expect(unlock(page, "wrong").get_by_text("did not accept")).to_be_visible()
    assert ("$HOME" in page.content(), page.get_by_label("Message").is_visible()) == (False, False)

    expect(unlock(page).locator("#name")).to_have_text(NAME)
    send(page, "a")
    kept = page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie, key.value, location.href])")
    assert "s3cret" not in page.content() + kept + "".join(urls)
    assert all(urlsplit(url).path.startswith("/llm/") for url in urls)
    page.reload()
    expect(page.get_by_label("API key")).to_be_focused()


def test_a_chat_by_keyboard_folds_its_reasoning_and_keeps_markup_as_text(page):
    page.keyboard.type(MARKUP)
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("b")
    page.keyboard.press("Enter")
    reply = page.get_by_role("article", name="Reply")
    expect(reply.locator("footer")).to_contain_text("7 tokens")
    assert page.get_by_role("article", name="You").text_content() == f"{MARKUP}\nb"
    assert (reply.locator("> .prose").text_content(), reply.locator("strong").text_content()) == (
        f"It is sunny. {MARKUP}",
        "sunny",
    )
    expect(page.locator("#spoken")).to_contain_text("It is sunny.")
    assert "Let me" not in reply.inner_text()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(reply.get_by_role("button", name="Copy the reply")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == ANSWER
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(reply.get_by_text(f"Let me see {MARKUP}")).to_be_visible()
    assert [page.locator(tag).count() for tag in ("img", "script")] == [1, 1]  # the page's own

    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("5")
    reply, request = send(page, "c")
    body = request.post_data_json
    assert [each["content"] for each in body["messages"]] == ["Be brief.", f"{MARKUP}\nb", ANSWER, "c"]
    assert (body["model"], body["temperature"], body["max_tokens"]) == (NAME, 0, 5)
    expect(reply).to_contain_text("Cut off at the limit")
    page.get_by_role("button", name="Start over").click()
    page.get_by_label("Model or adapter").select_option("tuned")
    _, request = send(page, "d")
    body = request.post_data_json
    assert (body["model"], len(body["messages"]), request.response().status) == ("tuned", 2, 200)


def test_markdown_is_structure_and_only_safe_links_are_links(page):
    text = """# Title\n\n3. three\n4. *four*\n   - [x] ~~done~~\n\n| a | b |\n|---|--:|\n| `<i>` | 1 &lt; 2 &amp;lt; |\n
> quoted \\*\n\n```html\n<b>&amp;</b>\n```\n\n<div>\n**in** <!-- c --></div>\n
[a](https://a.invalid/?x=1&amp;y=2) <mailto:b@b.invalid> www.c.invalid [late][d] ![e](https://e.invalid/e.png)
[f](javascript:alert(1)) [g](JaVa&#9;Script:alert(1)) [h](data:text/html,x) [i](/sleep) [j](//j.invalid) <file:///k>
![l](data:image/png;base64,AAAA) [m](https://m.invalid/"onfocus="alert(1))\n\n[d]: http://d.invalid"""
    reply = answer_with(page, *re.findall(r"(?s).{1,7}", text))
    expected = {
        "h3": "Title",
        "ol[start='3'] em": "four",
        "ol ul li": "☑ done",
        "td code": "<i>",
        "td.right": "1 < 2 &lt;",
        "blockquote": "quoted *",
        "pre": "<b>&amp;</b>",
        "p:has(strong)": "<div>in <!-- c --></div>",
    }
    assert {selector: reply.locator(selector).text_content() for selector in expected} == expected
    assert [link.get_attribute("href") for link in reply.locator("a").all()] == [
        "https://a.invalid/?x=1&y=2",
        "mailto:b@b.invalid",
        "http://www.c.invalid/",
        "http://d.invalid/",
        "https://e.invalid/e.png",
        "https://m.invalid/%22onfocus=%22alert(1)",
    ]
    assert reply.locator("img, b, i").count() == 0
    assert answer_with(page, deep := ">" * 20_000 + " deep").locator(".prose").text_content() == deep


def test_the_browser_itself_refuses_markup_from_a_string(server, browser):
    with browser.new_page() as page:
        page.goto(server.url)
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")


def test_a_refusal_gives_the_message_back_and_a_cut_stream_says_so(page):
    expect(send(page, "refuse")[0]).to_contain_text("the chat template refused these messages: not <b>this</b>")
    expect(page.get_by_label("Message")).to_have_value("refuse")
    assert len(send(page, "a")[1].post_data_json["messages"]) == 1
    expect(answer_with(page, "half", end="")).to_contain_text(re.compile("half.*ended before the reply did"))
    failure = f"data: {json.dumps({'error': {'message': MARKUP}})}\n\ndata: [DONE]\n\n"
    expect(answer_with(page, "half", end=failure).locator("dd")).to_have_text(MARKUP)


@pytest.mark.parametrize("by_key", [False, True])
def test_stop_ends_the_work_and_keeps_the_text(server, page, by_key):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    reply, _ = send(page, "go on", waits=False)
    expect(reply).to_contain_text("and on and on")
    page.keyboard.press("Escape") if by_key else page.get_by_role("button", name="Stop").click()
    expect(reply).to_contain_text("Stopped")
    wait_until(lambda: server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 1)
    expect(page.get_by_label("Message")).to_be_focused()
    assert "and on and on" in reply.text_content()


def test_rungs_and_charts_follow_the_server_and_polling_is_neither_logged_nor_counted(server, page):
    def chart(title):
        return page.get_by_role("figure").filter(has_text=title)

    fastest, second_fastest, *_ = usable_rungs()
    expect(page.locator("#facts")).to_contain_text(f"Kernels{second_fastest}Struck out{fastest}")
    expect(chart("Queue")).to_contain_text("0 running")
    with server.connect() as first, server.connect() as second:
        for connection in (first, second):
            body = json.dumps({"prompt": "<loop>", "max_tokens": 200_000})
            connection.request("POST", "/v1/completions", body, BEARER | {"Content-Type": "application/json"})
        expect(chart("Queue")).to_contain_text("1 running1 waiting")
        expect(chart("Throughput").locator("strong")).to_have_text(re.compile("^[1-9].* tok/s"))
        for title in ("Throughput", "Latency", "Queue", "Cache"):
            expect(chart(title).locator("path").first).to_have_attribute("d", re.compile(r"V\d"))
    wait_until(lambda: server.json("/load", **BEARER) == {"server_load": 0})
    figures = server.json("/page/state", **BEARER)["figures"]
    assert [figures[name] for name in ("prompt_tokens", "output_tokens", "first_token_s", "later_token_s")] == [
        pytest.approx(server.metric(f"vllm:{name}"))
        for name in (
            "prompt_tokens_total",
            "generation_tokens_total",
            "time_to_first_token_seconds_sum",
            "inter_token_latency_seconds_sum",
        )
    ]
    handlers = set(re.findall('handler="(.*?)"', server.request("/metrics").body))
    logged = set(re.findall(r"(?:GET|POST) '(.*?)'", server.log.read_text()))
    assert {"/v1/completions"} <= handlers == logged <= {"/v1/completions", "/v1/chat/completions"}


def test_snippets_run_and_send_the_very_text(server, page, tmp_path):
    text = "it's \"$(touch ran)\" `touch ran` \\n \\\n'; touch ran; ' é😀\u2028 true"
    page.get_by_label("Message").fill(text)
    page.evaluate("navigator.clipboard.writeText = undefined")  # as over plain HTTP to another machine
    page.get_by_role("button", name="Copy the snippet").click()
    assert page.evaluate("navigator.clipboard.readText()").startswith(f"curl {server.url}/llm/v1/chat/completions")
    by_curl, by_python = run_snippets(page, tmp_path)
    assert json.loads(by_curl)["choices"][0]["message"]["content"] == by_python.strip() == ANSWER
    *_, first, second = re.findall(r"' asks (.*)", server.log.read_text())
    assert first == second == repr(f"user: {text}</s><turn>")
    assert not list(tmp_path.iterdir())


def test_on_a_phone_nothing_overflows_and_every_control_has_a_name(server, visit):
    page = unlock(visit(server, **PHONE, color_scheme="dark"))
    answer_with(page, f"{'x' * 300}\n\n```\n{'y' * 300}\n```\n\n{'|cell' * 30}|\n{'|-' * 30}|")
    page.get_by_role("button", name="Settings").tap()
    for shown, other in (("#conversation", "#server"), ("#server", "#conversation")):
        assert (page.locator(shown).is_visible(), page.locator(other).is_visible()) == (True, False)
        widths = page.locator("html, #scroller, #server").evaluate_all("all => all.map(each => each.scrollWidth)")
        assert max(widths) == 360
        controls = re.findall(
            r"- (?:button|textbox|spinbutton|radio|combobox)\b(.*)", page.locator("body").aria_snapshot()
        )
        assert len(controls) > 3
        assert all(control.startswith(' "') for control in controls)
        page.get_by_role("button", name="Server figures").tap()


def test_phases_then_the_diagnosis_reach_a_tab_whose_timers_stand_still_and_it_recovers(tiny_llama, tmp_path, visit):
    (model := tmp_path / "<img src=x onerror=alert(1)>").mkdir()
    model = copy_of(tiny_llama, model)

    def freeze(page):
        page.clock.install(time=0)
        page.clock.pause_at(1)

    with launch(tmp_path, model, env=faults.inject(tmp_path, faults.gated, str(tmp_path))) as server:
        page = visit(server, before=freeze)
        for phase, words in (("importing", "Importing"), ("self-testing", "Testing"), ("loading", "Loading")):
            expect(page.locator("[aria-current=step]")).to_contain_text(words)
            if phase == "loading":
                expect(page.get_by_role("progressbar", name="Loading the weights")).to_be_visible()
                (model / "model.safetensors").rename(tmp_path / "away")
            (tmp_path / phase).touch()
        expect(page.get_by_role("heading", name="The server has failed")).to_be_visible()
        assert server.process.wait() == 3
    said = re.findall("^(?:error|note|hint): (.*)", server.log.read_text().replace("`", ""), re.MULTILINE)
    assert "<img src=x" in said[0]
    with page.expect_event("requestfailed"):
        page.clock.resume()
    for _ in range(2):
        page.wait_for_event("requestfailed")
    assert (page.locator("#diagnosis dd").all_text_contents(), page.locator("img").count()) == (said, 1)

    (tmp_path / "away").rename(model / "model.safetensors")
    edit_json(model / "tokenizer_config.json", remove=["chat_template"])
    with serve(tmp_path, model, "--port", urlsplit(server.url).port, "--disable-log-stats") as server:
        expect(page.get_by_text("This model has no chat template")).to_be_visible()
        expect(page.locator("#charts")).to_contain_text("--disable-log-stats")
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Temperature").fill("0")
        reply, _ = send(page, "a time")
        expected = json.loads(run_snippets(page, tmp_path)[0])["choices"][0]["text"]
        assert reply.locator(".prose").text_content() == expected != ""
        server.process.terminate()
        assert server.process.wait() == 0
    expect(page.get_by_role("heading", name="The server does not answer")).to_be_visible()
    assert (reply.is_visible(), page.get_by_role("button", name="Send").is_enabled()) == (True, False)


def test_pictures_are_attached_removed_and_sent(tmp_path, visit):
    picture = picture_file(pixels())
    with serve(tmp_path, write_seeing(tmp_path, "smolvlm"), "--override-generation-config.max_new_tokens", 4) as server:
        page = visit(server)
        for name in ("paste", "drop"):
            page.get_by_label("Message").evaluate(HAND_OVER, name)
        attach(page, f"{MARKUP[:28]}.png", "image/png", picture)
        for name in ("paste", "drop"):
            page.get_by_role("button", name=f"Remove {name}.png").click()
        reply, request = send(page, "a")
        url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "a"}]
        assert request.post_data_json["messages"] == [{"role": "user", "content": parts}]
        assert (request.response().status, reply.locator(".diagnosis").count()) == (200, 0)
        expect(page.get_by_role("article", name="You").locator("img")).to_have_js_property("naturalWidth", 64)
        attach(page, "notes.txt", "text/plain", b"no picture")
        expect(send(page, "b")[0].locator(".diagnosis")).to_contain_text("content[0]")
        expect(page.get_by_role("button", name="Remove notes.txt")).to_be_visible()


def test_a_chat_model_that_hears_takes_a_recording(tmp_path, visit):
    from tests.server.test_vibevoice_routes import RATE, write_scripted

    with serve(tmp_path, write_scripted(tmp_path / "model"), "--max-model-len", "4K") as server:
        attach(page := visit(server), "clip.wav", "audio/wav", sound_file(noise(RATE), RATE))
        reply, request = send(page, "")
        assert [part["type"] for part in request.post_data_json["messages"][0]["content"]] == ["audio_url"]
        expect(reply).to_contain_text("Goodbye.")


def test_whisper_transcribes_a_file(tiny_whisper, tmp_path, visit):
    (tmp_path / "recording.wav").write_bytes(recording := as_wav(warble(1.5)))
    with serve(tmp_path, tiny_whisper, "--served-model-name", NAME) as server:
        page = visit(server)
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_text("Attach a recording first.")).to_be_visible()
        attach(page, "talk.wav", "audio/wav", recording)
        reply, _ = send(page, "")
        by_curl, by_python = run_snippets(page, tmp_path)
        assert reply.locator(".prose").text_content() == json.loads(by_curl)["text"] != ""
        assert by_python.split() == json.loads(by_curl)["text"].split()


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("BertModel", {"mode": "mean_tokens", "normalize": False}),
        ("BertForSequenceClassification", {"num_labels": 1}),
        ("BertForSequenceClassification", {"id2label": {0: "sad", 1: MARKUP, 2: "glad"}}),
    ],
    ids=["embed", "rerank", "classify"],
)
def test_models_that_pool_rank_lines_or_labels(tmp_path, visit, architecture, config):
    query, *documents = lines = ["a b", MARKUP, "the quick brown fox", "a c"]
    with serve(tmp_path, write_pooling_model(tmp_path, architecture, **config)) as server:
        reply, _ = send(page := visit(server), "\n".join(lines))
        if "id2label" in config:
            scores = server.json("/classify", {"input": "\n".join(lines)})["data"][0]["probs"]
            documents = config["id2label"].values()
        else:
            scored = server.json("/score", {"queries": query, "documents": documents})
            scores = [each["score"] for each in scored["data"]]
        expected = sorted(zip(documents, scores, strict=True), key=lambda row: -row[1])
        assert ranking_of(reply) == [(text, pytest.approx(score, abs=6e-4)) for text, score in expected]  # 3 decimals
        by_curl, by_python = run_snippets(page, tmp_path)
        numbers = [re.findall(r"-?\d\.\d{4,}(?:e-?\d+)?", text) for text in (by_curl, by_python)]
        assert numbers[1]
        np.testing.assert_array_equal(np.float32(numbers[0][: len(numbers[1])]), np.float32(numbers[1]))
