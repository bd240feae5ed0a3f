import pytest

from app.sandbox.client import Sandbox
from app.sandbox.messages import Setup
from app.sandbox.workers import Worker


@pytest.fixture
async def sandbox():
    running = Sandbox(Setup({"<tool_call>": 151_657}, []))
    yield running
    await running.close()


@pytest.fixture
def begun(monkeypatch):
    """The process of each job that has been started, in order."""
    processes, begin = [], Worker.begin

    def record(worker, *arguments):
        processes.append(worker._process)
        begin(worker, *arguments)

    monkeypatch.setattr(Worker, "begin", record)
    return processes
