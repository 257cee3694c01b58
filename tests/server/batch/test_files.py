"""Reading a batch, and taking up the results of an earlier run. No model is needed."""

import io
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstlight.cli.main import main
from firstlight.exceptions import OptionError, ResourceError
from firstlight.server.batch.ledger import Ledger
from firstlight.server.batch.lines import Line, LineError, read_lines
from firstlight.server.batch.results import Failure, Result, Results
from firstlight.server.batch.run import Batch
from tests.support.batches import batch_line, results_in

LINES = [batch_line("é\u2028", prompt="a"), "{broken", batch_line("b", prompt="b"), "{broken"]
CLEAN = "\n".join(LINES) + "\n"


def run(data, path, model="m", retry_failed=False):
    """Gives each line that has no result a made-up one, and returns their numbers."""
    with closing(Results(path)) as results, closing(Ledger(model)) as ledger:
        batch, numbers = Batch(io.BytesIO(data), results, ledger, 1000), []
        results.take_up(ledger, retry_failed=retry_failed)
        for result_id, line in batch.lines_to_run():
            numbers.append(line.number)
            try:
                results.write(Result(result_id, ledger.request(line).custom_id))
            except LineError as error:
                results.write(Result(result_id, error.custom_id, error=Failure(error.code, "", None, 0)))
    return numbers


def test_results_of_an_earlier_release_are_resumed(tmp_path):
    """Users keep these files, so neither the ids nor the fields may change."""
    lines = b'{"custom_id": "a", "url": "/v1/completions", "body": {}}\n{broken\n{broken\n{new\n'
    failure = '"custom_id":null,"response":null,"error":{"code":"invalid_json_line","message":"","param":null,"line":2}'
    (path := tmp_path / "out").write_text(
        '{"id":"batch_req_a4f106aca50cd09152bed55b6eaece7f","custom_id":"a",'
        '"response":{"status_code":200,"request_id":"r","body":{}},"error":null}\n'
        f'{{"id":"batch_req_b49cbb6ba6cb53643d8079a1362d638a",{failure}}}\n'
        f'{{"id":"batch_req_b49cbb6ba6cb53643d8079a1362d638a_1",{failure}}}\n'
    )
    assert run(lines, path) == [4]


def test_a_run_that_is_killed_at_any_byte_loses_and_repeats_nothing(tmp_path):
    path = tmp_path / "out"
    assert run(CLEAN.encode(), path) == [1, 2, 3, 4]
    whole = path.read_bytes()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length] + b"\0" * (length % 2))
        assert run(CLEAN.encode(), path) == [1, 2, 3, 4][whole[:length].count(b"\n") :]
        assert path.read_bytes() == whole


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        ("\n" + CLEAN.replace("\n", " \r\n\t\n")).encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        CLEAN.strip().encode(),
    ],
    ids=["bom", "utf-16", "cr", "blank", "joined", "unended"],
)
def test_the_way_a_file_was_saved_changes_nothing(data, tmp_path):
    run(CLEAN.encode(), tmp_path / "clean")
    run(data, tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == (tmp_path / "clean").read_bytes()
    assert run(data, tmp_path / "clean") == []


def test_a_mended_or_added_line_runs_alone_and_failures_on_request(tmp_path):
    path = tmp_path / "out"
    run(CLEAN.encode(), path)
    mended = "\n".join([batch_line("first"), *LINES[:3], batch_line("mended"), batch_line("b", prompt="c")]).encode()
    assert run(mended, path) == [1, 5, 6]
    assert run(mended, path, retry_failed=True) == [3, 6]
    codes = [(each["custom_id"], each["error"] and each["error"]["code"]) for each in results_in(path)]
    assert codes[:4] == [("é\u2028", None), ("b", None), ("first", None), ("mended", None)]
    assert codes[4:] == [(None, "invalid_json_line"), ("b", "duplicate_custom_id")]
    assert [each.name for each in tmp_path.iterdir()] == ["out"]


def test_an_output_of_anything_else_is_left_as_it_is(tmp_path):
    path = tmp_path / "out"
    run(CLEAN.encode(), path)
    ours = path.read_bytes()
    for held, data, model in [
        (ours, CLEAN, "other"),
        (ours, LINES[0], "m"),
        (b"notes", CLEAN, "m"),
        (b"{}\n", "", "m"),
    ]:
        path.write_bytes(held)
        with pytest.raises(OptionError, match=r"something other than results(.|\n)*--overwrite"):
            run(data.encode(), path, model)
        assert path.read_bytes() == held


def test_two_runs_cannot_share_an_output_and_a_full_disk_is_named(tmp_path):
    with closing(Results(tmp_path / "out")), pytest.raises(ResourceError, match="another run"):
        Results(tmp_path / "out")
    with pytest.raises(ResourceError, match="No space left"):
        run(CLEAN.encode(), type(tmp_path)("/dev/full"))


def test_an_input_that_changes_under_a_run_stops_it():
    with closing(Ledger("m")) as ledger:
        batch = Batch(file := io.BytesIO(CLEAN.encode()), None, ledger, 1000)
        file.getbuffer()[3] = ord("x")
        with pytest.raises(OptionError, match="was changed"):
            list(batch.lines_to_run())


@pytest.mark.parametrize(
    ("data", "code", "custom_id"),
    [
        (b"[1]", "invalid_request", None),
        (b'{"custom_id": 7}', "invalid_request", None),
        (b'{"custom_id": "\xff"}', "invalid_json_line", None),
        (b'{"custom_id": "a", "body": ' + b"[" * 10**5, "invalid_json_line", None),
        (b'{"custom_id": "a", "url": "/v1/completions"}', "invalid_request", "a"),
        (b'{"custom_id": "a", "url": "/v1/completions", "body": []}', "invalid_request", "a"),
        (batch_line("a").replace("POST", "GET").encode(), "invalid_request", "a"),
        (batch_line("a", "/sleep").encode(), "invalid_url", "a"),
        (batch_line("a", stream="true").encode(), "invalid_request", "a"),
        (batch_line("a", "/v1/responses", background=True).encode(), "invalid_request", "a"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_says_why(data, code, custom_id):
    with pytest.raises(LineError) as caught:
        Line(1, data).request()
    assert (caught.value.code, caught.value.custom_id) == (code, custom_id)


@given(st.lists(st.binary(max_size=30).map(lambda data: data.translate(None, b"\r\n\0"))))
def test_no_bytes_and_no_length_of_a_line_reach_its_neighbours(others):
    lines = list(read_lines(io.BytesIO(b"\n".join([b"first", *others, b"last"])), 10))
    assert (lines[0], lines[-1]) == (Line(1, b"first"), Line(len(others) + 2, b"last"))
    for line in lines:
        assert len(line.data) <= 44
        with pytest.raises(LineError):
            line.request()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-i {0}/in", "`--output-file` is missing"),
        ("-i {0}/none -o {0}/out", "cannot read"),
        ("-i {0}/in -o {0}/in --overwrite", "the same file"),
        ("-i {0}/in -o {0}/out --port 1", "`--port` is an option of `firstlight serve`"),
    ],
)
def test_a_wrong_command_is_refused_before_any_model_is_looked_for(flags, message, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "in").write_text(CLEAN)
    with pytest.raises(SystemExit, match="2"):
        main(["run-batch", "--model", "unused", *flags.format(tmp_path).split()])
    assert message in caplog.text
    assert (tmp_path / "in").read_text() == CLEAN
