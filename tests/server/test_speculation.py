"""What a client sees of bursts and drafts."""

import pytest

from tests.support.server import serve, wait_until


def stream(server, **fields):
    body = {"ignore_eos": True, "return_token_ids": True} | fields
    return server.client.completions.create(model=None, prompt=[5, 6, 5, 6], stream=True, extra_body=body)


def test_each_token_of_a_burst_has_a_chunk_and_a_stop_string_ends_it(server):
    chunks = [chunk.choices[0] for chunk in stream(server, max_tokens=12, seed=1)]
    assert [len(chunk.token_ids) for chunk in chunks] == [1] * 12
    text, stop = "".join(chunk.text for chunk in chunks), "".join(chunk.text for chunk in chunks[2:5])
    assert (
        "".join(chunk.choices[0].text for chunk in stream(server, max_tokens=12, seed=1, stop=stop))
        == text[: text.index(stop)]
    )


@pytest.mark.full
def test_drafts_are_counted_and_a_stream_outlives_its_engine(tiny_llama, tmp_path):
    def count(name, **labels):
        return server.metric(f"vllm:spec_decode_num_{name}_total", engine="0", **labels)

    settings = {"max_tokens": 900, "seed": 1, "temperature": 0.3, "allowed_token_ids": [5, 6]}
    with serve(tmp_path, tiny_llama, "-sc", '{"method": "ngram"}', "--spec-tokens", 3) as server:
        expected = [chunk.choices[0].token_ids for chunk in stream(server, **settings)]
        chunks = stream(server, **settings)
        found = [next(chunks).choices[0].token_ids]
        server.engine.kill()
        assert found + [chunk.choices[0].token_ids for chunk in chunks] == expected
        assert wait_until(server.is_idle)
        by_position = [count("accepted_tokens_per_pos", position=str(place)) for place in range(3)]
        assert by_position == sorted(by_position, reverse=True)
        assert 0 < sum(by_position) == count("accepted_tokens") <= count("draft_tokens") <= 3 * count("drafts")
