"""Pictures and video through the `openai` client and `LLM`, on tiny models and against transformers."""

import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
from PIL import Image

from firstlight import LLM, SamplingParams
from tests.server.agents import anthropic_client, converse, respond
from tests.support import media
from tests.support.server import serve, wait_until
from tests.support.vision import PLACEHOLDERS, noise, oracle_inputs, oracle_logprobs, write_seeing

pytestmark = pytest.mark.full

FIRST, SECOND = noise(70, 130), noise(150, 64)
NO_MARKS = dict.fromkeys(range(300, 304), -100)  # transformers would take one in an output for a slot
TOLERANCE = 1e-3  # of float32, as for the models alone


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if self.path.startswith("/slow"):
            self.server.release.wait()
        body = media.picture_file(FIRST)
        self.send_response(404 if self.path == "/gone" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def files():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.paths, server.release, server.url = [], threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.release.set()
        server.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_seeing(tmp_path_factory.mktemp("qwen"), "qwen3.5")


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    folder = tmp_path_factory.mktemp("album")
    (folder / "first.jpg").write_bytes(media.picture_file(FIRST))  # a PNG, whatever its name
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, model, album):
    flags = ["--dtype", "float32", "--served-model-name", "m", "--max-model-len", 500, "--enable-prompt-tokens-details"]
    flags += ["--allowed-local-media-path", album, "--allowed-media-domains", "127.0.0.1", "--trust-request-mm-kwargs"]
    flags += ["--allow-private-media-addresses", "--image-fetch-timeout", 600, "--max-queued-media-bytes", "2M"]
    with serve(tmp_path_factory.mktemp("server"), model, *flags, "--limit-mm-per-prompt.image", 3) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def image(source):
    url = source if isinstance(source, str) else media.data_url(media.picture_file(source))
    return {"type": "image_url", "image_url": {"url": url}}


def user(*content):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return [{"role": "user", "content": parts}]


def ask(server, *content, **more):
    fields = {"model": "m", "temperature": 0, "max_tokens": 3, "logprobs": True}
    extra = {"return_token_ids": True, "ignore_eos": True, "logit_bias": NO_MARKS} | more
    return server.client.chat.completions.create(messages=user(*content), **fields, extra_body=extra)


def scores(reply):
    return [entry.logprob for entry in reply.choices[0].logprobs.content]


def check(folder, text, images, prompt, output, logprobs, **settings):
    inputs = oracle_inputs(folder, f"<s>[user] {text}</s>[assistant]", images, **settings)
    assert prompt == inputs["input_ids"][0].tolist()
    expected = oracle_logprobs(folder, inputs, output)[len(prompt) - 1 : -1]
    expected[:, list(NO_MARKS)] -= 100
    assert output == expected.argmax(-1).tolist()
    assert logprobs == pytest.approx(expected.max(-1).values.tolist(), abs=TOLERANCE)


@pytest.mark.parametrize("settings", [{}, {"size": {"shortest_edge": 1024, "longest_edge": 4096}}])
def test_a_chat_with_pictures_gets_the_answer_of_transformers(server, model, settings):
    content, mark = ("is ", image(FIRST), " like ", image(SECOND), "?"), PLACEHOLDERS["qwen3.5"]
    reply = ask(server, *content, mm_processor_kwargs=settings)
    answer = reply.prompt_token_ids, reply.choices[0].token_ids, scores(reply)
    check(model, f"is {mark} like {mark}?", [FIRST, SECOND], *answer, **settings)
    counted = server.json("/tokenize", {"messages": user(*content), "mm_processor_kwargs": settings})
    assert counted["tokens"] == reply.prompt_token_ids


def test_a_picture_is_the_same_however_it_comes_and_only_the_same_one_is_cached(server, album, files):
    first = ask(server, image(FIRST), "what is it?", cache_salt="ways")
    bitmap = media.data_url(media.picture_file(FIRST, "BMP"), "image/jpeg")
    for url in (bitmap, (album / "first.jpg").as_uri(), f"{files.url}/first"):
        again = ask(server, image(url), "what is it?", cache_salt="ways")
        assert scores(again) == scores(first)
        assert again.usage.prompt_tokens_details.cached_tokens > 16
    other = ask(server, image(FIRST[::-1].copy()), "what is it?", cache_salt="ways")
    assert other.prompt_token_ids == first.prompt_token_ids
    assert scores(other) != scores(first)


def test_a_picture_gives_the_same_answer_in_each_protocol(server):
    url, fields = image(FIRST)["image_url"]["url"], {"ignore_eos": True, "logit_bias": NO_MARKS}
    chat = ask(server, image(FIRST), "what is it?")
    expected = chat.choices[0].message.content, chat.usage.prompt_tokens

    question = user({"type": "input_image", "image_url": url}, "what is it?")
    response = respond(server.client, stream=True, input=question, max_output_tokens=3, extra_body=fields)
    assert (response.output_text, response.usage.input_tokens) == expected

    claude, source = anthropic_client(server), {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}
    question = user({"type": "image", "source": source}, "what is it?")
    message = converse(claude, stream=True, messages=question, max_tokens=3, extra_body=fields)
    assert (
        message.content[0].text,
        claude.messages.count_tokens(model="m", messages=question).input_tokens,
    ) == expected

    damaged = user("a", {"type": "input_image", "image_url": "data:;base64,AAAA"})
    error = server.json("/v1/responses", {"instructions": "b", "input": damaged})["error"]
    assert (error["param"], error["message"].partition(":")[0]) == ("input", "`input[0].content[1]`")


def test_a_picture_on_a_route_that_pools_is_refused(server):
    for path in ("/v1/embeddings", "/classify", "/pooling"):
        error = server.json(path, {"messages": user(image(FIRST))})["error"]
        assert (error["code"], error["param"]) == (400, "messages")


def test_another_question_about_a_picture_starts_behind_it(server):
    first = ask(server, picture := image(noise(192, 192)), "what is it?", cache_salt="behind")
    second = ask(server, picture, "is it red?", cache_salt="behind")
    assert second.usage.prompt_tokens_details.cached_tokens == first.prompt_token_ids.index(301)


def test_a_video_is_seen_in_the_frames_that_are_asked_for(server):
    part = {"type": "video_url", "video_url": {"url": media.data_url(media.video_file(media.frames(16), 4))}}
    for extra, num_pairs in (({}, 4), ({"media_io_kwargs": {"video": {"num_frames": 3}}}, 2)):
        assert ask(server, part, "what happens?", **extra).prompt_token_ids.count(300) == num_pairs


def test_a_bad_part_is_a_400_that_names_it(server, files, tmp_path):
    (tmp_path / "outside.png").write_bytes(media.picture_file(FIRST))
    for part, cause in (
        (image(media.data_url(b"")), "empty"),
        (image(media.data_url(media.picture_file(FIRST)[:300])), "damaged"),
        (image(f"{files.url}/gone"), "404"),
        (image((tmp_path / "outside.png").as_uri()), "allowed"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "takes no audio"),
        (image(noise(1, 300)), "200"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause) as caught:
            ask(server, "a", image(FIRST), part)
        assert caught.value.body["message"].startswith("`messages[0].content[2]`: ")
        assert caught.value.param == "messages"
    with pytest.raises(openai.BadRequestError, match=r"At most 3 image\(s\)"):
        ask(server, *[image(FIRST)] * 4)
    with pytest.raises(openai.BadRequestError, match="repeated for each choice"):
        ask(server, image(FIRST), n=100, temperature=1)


@pytest.mark.parametrize("value", [None, "x", -1, 0, 1e300, 2**70, [1], {"longest_edge": "x"}, True])
def test_no_setting_makes_the_server_fail(server, value):
    video = {"type": "video_url", "video_url": {"url": media.data_url(media.video_file(media.frames(4), 4))}}
    for name in ("min_pixels", "max_pixels", "size", "fps", "num_frames", "min_frames", "do_sample_frames"):
        body = {"messages": user(image(SECOND), video), "mm_processor_kwargs": {name: value}}
        assert server.request("/tokenize", body).status in (200, 400), name


def test_urls_that_hang_hold_up_neither_text_nor_inline_pictures(server, files):
    with ThreadPoolExecutor(24) as pool:  # more than the threads that tokenize, on up to 20 cores
        slow = [pool.submit(ask, server, image(f"{files.url}/slow")) for _ in range(24)]
        try:
            wait_until(lambda: len(files.paths) == 8)
            ask(server, "a")
            inline = ask(server, image(FIRST))
            assert len(files.paths) == 8
        finally:
            files.release.set()
        assert {tuple(scores(each.result())) for each in slow} == {tuple(scores(inline))}


def test_media_beyond_the_queues_limit_get_a_503_while_text_is_taken(server):
    def load():
        return server.json("/load")["server_load"]

    wait_until(lambda: load() == 0)
    with ThreadPoolExecutor(2) as pool:
        server.engine.suspend()
        try:
            taken = [pool.submit(ask, server, image(FIRST), n=60, temperature=1)]  # 24 KiB each, of 2 MiB
            wait_until(lambda: load() == 1)
            with pytest.raises(openai.InternalServerError, match="bytes of media") as caught:
                ask(server, image(FIRST), n=60, temperature=1)
            taken.append(pool.submit(ask, server, "a"))
            wait_until(lambda: load() == 2)
        finally:
            server.engine.resume()
    assert (caught.value.status_code, [len(each.result().choices) for each in taken]) == (503, [60, 1])
    assert len(ask(server, image(FIRST), n=60, temperature=1).choices) == 60


def test_nothing_more_is_fetched_for_a_client_that_has_left(server, files):
    urls = [f"{files.url}/slow", *[media.data_url(media.picture_file(FIRST))] * 2]
    videos = [{"video_url": media.data_url(media.video_file(media.frames(2)))}] * 2 + [{"video_url": f"{files.url}/v"}]
    body = json.dumps({"messages": user(*map(image, urls), *videos)})
    ended = partial(server.metric, "http_requests_total", handler="/tokenize")
    server.request("/tokenize", {"prompt": "a"})
    before = ended()
    with server.connect() as connection:
        connection.request("POST", "/tokenize", body, {"Content-Type": "application/json"})
        wait_until(lambda: files.paths)
    assert ended() == before  # by the time of this answer, the server has seen the other connection end
    files.release.set()
    wait_until(lambda: ended() > before)
    assert files.paths == ["/slow"]


def test_by_default_no_private_address_file_or_setting_is_allowed(tmp_path, album, files):
    folder = write_seeing(tmp_path / "model", "smolvlm")
    with serve(tmp_path, folder, "--served-model-name", "m") as server:
        for source, more, flag in (
            (f"{files.url}/first", {}, "--allow-private-media-addresses"),
            ((album / "first.jpg").as_uri(), {}, "--allowed-local-media-path"),
            (FIRST, {"mm_processor_kwargs": {"do_image_splitting": False}}, "--trust-request-mm-kwargs"),
        ):
            with pytest.raises(openai.BadRequestError, match=flag):
                ask(server, image(source), **more)
        assert not files.paths
        url, padding = media.data_url(media.picture_file(FIRST)), " " * 33 * 2**20  # more than a text model takes
        assert server.request("/tokenize", {"messages": user(image(url + padding))}).status == 200
        for content in ([padding], [image(url), padding]):
            error = server.json("/v1/chat/completions", {"messages": user(*content)})["error"]
            assert (error["code"], "apart from its media" in error["message"]) == (413, True)


def test_llm_takes_pictures_in_prompts_and_in_chats(tmp_path):
    folder, mark = write_seeing(tmp_path, "paddleocr-vl"), PLACEHOLDERS["paddleocr-vl"]
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True, logit_bias=NO_MARKS)
    cases = [(f"{mark}{mark}OCR:", [FIRST, SECOND]), ("no picture", []), (f"{mark}OCR:", [SECOND])]
    prompts = [
        {
            "prompt": f"<s>[user] {text}</s>[assistant]",
            "multi_modal_data": {"image": list(map(Image.fromarray, images))},
        }
        for text, images in cases
    ]
    chats = [[{"role": "user", "content": "no picture"}], user({"image_pil": Image.fromarray(SECOND)}, "OCR:")]
    with LLM(folder, dtype="float32") as llm:
        outputs = llm.generate(prompts, params, tokenization_kwargs={"add_special_tokens": False})
        outputs += llm.chat(chats, params)
    for (text, images), output in zip(cases + cases[1:], outputs, strict=True):
        (only,) = output.outputs
        logprobs = [each[token].logprob for each, token in zip(only.logprobs, only.token_ids, strict=True)]
        check(folder, text, images, output.prompt_token_ids, list(only.token_ids), logprobs)
