"""What a step costs, counted in calls and not in time."""

from tests.scheduler.simulation import Simulation


def test_a_long_queue_is_not_looked_up_whole_at_every_step(monkeypatch):
    simulation, looked_up = Simulation(seqs=128, step=32), []
    find_cached = simulation.cache.find_cached
    monkeypatch.setattr(
        simulation.cache, "find_cached", lambda each: looked_up.append(each.job.id) or find_cached(each)
    )
    queued = [simulation.add([100 + number] * (400 + number)) for number in range(100)][1:]
    for _ in range(2):
        simulation.step()
    looked_up.clear()
    for _ in range(7):
        simulation.step()
    assert len(looked_up) < 2 * len(queued)
    assert set(looked_up) == set(queued)  # each has had its turn

    question = simulation.add([7] * 5)
    simulation.step()
    assert simulation.finished == [question]
