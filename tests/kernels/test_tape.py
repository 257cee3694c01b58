import pytest
import torch

from firstlight.kernels.cpu.tape import Tape
from tests.support.engine import job, new_core, random_jobs, run


def test_replay_equals_eager(tiny_llama, kernels):
    replayed, eager = (run(new_core(tiny_llama, kernels, enforce_eager=eager), *random_jobs(5)) for eager in (0, 1))
    assert replayed == eager


@pytest.mark.parametrize(("num_steps", "calls_per_token"), [(1, 3), (16, 1)])
def test_a_step_is_three_native_calls_and_a_pass_of_a_burst_one(
    tiny_llama, kernels, monkeypatch, num_steps, calls_per_token
):
    core, calls, native = new_core(tiny_llama, kernels, num_scheduler_steps=num_steps), [], kernels._run
    monkeypatch.setattr(kernels, "_run", lambda *arguments: calls.append(native(*arguments)))
    run(core, job([5, 6, 7], max_tokens=4))
    assert len(calls) == 3 + 3 * calls_per_token  # the prompt's: the layers, the logits, the draw


def test_a_stray_torch_operation_disables_replay_with_one_line(kernels, caplog):
    x, weight = torch.randn(4, 8), torch.ones(8)
    forward = kernels.record(lambda rows: 2 * kernels.rms_norm(x[:rows], None, weight, 0), 4)
    x.fill_(3)
    torch.testing.assert_close(forward(2), torch.full((2, 8), 2.0))
    (line,) = caplog.messages
    assert "aten.mul" in line


def test_call_outs_run_in_their_place_at_every_replay_and_hold_no_buffer(kernels):
    x, weight, addresses = torch.randn(4, 8), torch.ones(8), []

    def reverse(source, target):
        addresses.append(target.data_ptr())
        target.copy_(source.flip(1))

    def forward(rows):
        y = x[:rows]
        for _ in range(6):
            wide = kernels.new_rows(rows, 11)
            kernels.call_out(reverse, y, wide[:, 3:])
            y = kernels.rms_norm(kernels.silu_multiply(wide[:, 3:], x[:rows]), None, weight, 1)
        return y

    replay = kernels.record(forward, 4)
    assert not addresses
    replay(4)
    assert len(set(addresses)) == 2
    x.normal_()
    assert torch.equal(replay(3), forward(3))


def test_a_buffer_is_reused_only_when_its_last_view_is_gone():
    tape = Tape()
    view = tape.new_output(4, 8)[1:]
    address = view.data_ptr() - 8 * 4
    other = tape.new_output(4, 8)
    assert other.data_ptr() != address
    del view
    assert tape.new_output(4, 8).data_ptr() == address
