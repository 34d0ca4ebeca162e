import socket
import subprocess
import sys

import psutil
import pytest

from lendstream.errors import UserError
from lendstream.simulator.broker import LocalBroker, free_port
from tests.support.workers import wait_until


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


@pytest.mark.kafka
@pytest.mark.usefixtures("broker")
def test_the_broker_stays_on_loopback_and_dies_with_its_command(tmp_path):
    port, folder = free_port(), tmp_path / "dáta, of kafka"
    command = [sys.executable, "-m", "lendstream", "broker", "--port", str(port), "--data-dir", folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as owner:
        try:
            assert any("is ready" in line for line in owner.stderr)
            family = psutil.Process(owner.pid).children(recursive=True)
            listening = {c.laddr.ip for each in family for c in each.net_connections() if c.status == "LISTEN"}
            assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
            with pytest.raises(UserError, match="another broker is using"):
                LocalBroker(folder).start()
        finally:
            owner.kill()
    wait_until(lambda: all(map(has_ended, family)), "the JVM to end")


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="Choose another --port"):
        LocalBroker(tmp_path, taken.getsockname()[1]).start()


@pytest.mark.parametrize(("banner", "complaint"), [(None, "no `java` on the PATH"), ('version "1.8.0"', "java is 8")])
def test_missing_or_old_java_is_named(tmp_path, monkeypatch, banner, complaint):
    if banner:
        (tmp_path / "java").write_text(f"#!/bin/sh\necho '{banner}' >&2\n")
        (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=complaint):
        LocalBroker(tmp_path / "data").start()


@pytest.mark.kafka
@pytest.mark.usefixtures("broker")
def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "server.properties").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        LocalBroker(tmp_path).start()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
