"""SIGKILL of each process of `adbandit serve`."""

import psutil

from tests.support.servers import ServerProcess, wait_until


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_killed_children_restart_and_exit_with_their_parent_without_data_loss(tmp_path):
    with ServerProcess("--data", tmp_path, "--demo") as service:

        def can_choose_ad():
            return service.http.get("/choose", headers={"connection": "close"}).status_code == 200

        assert can_choose_ad()
        [worker] = service.get_workers()
        worker.kill()
        wait_until(lambda: has_exited(worker))
        assert can_choose_ad()

        [redis] = [
            child for child in service.get_child_processes() if child.name().endswith("-server")
        ]
        redis.kill()
        wait_until(lambda: has_exited(redis))
        wait_until(lambda: service.http.get("/readyz").status_code == 200)
        assert can_choose_ad()

        children = service.get_child_processes()
        service.process.kill()
        wait_until(lambda: all(map(has_exited, children)))
    with ServerProcess("--data", tmp_path) as restarted_service:
        assert restarted_service.http.get("/placements/default/stats").json()["impressions"] == 3
