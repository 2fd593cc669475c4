from seqserve.service.engine.scheduler import Cores
from tests.servers import wait_until


def test_workers_see_each_other_work(tmp_path):
    first, second = (Cores(tmp_path / "busy", worker, 2) for worker in range(2))
    assert second.are_idle()
    first.occupy(3600)
    assert not second.are_idle()
    first.release()
    assert second.are_idle()
    first.occupy(0.001)  # and dies
    wait_until(second.are_idle)
