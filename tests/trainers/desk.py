"""Real jobs, one for each pretended pod, and the operator's part with no cluster and no engines."""

import contextlib
import dataclasses
import secrets
import threading
import time

from tests.models import free_port
from weightsync.contract import Briefing, JobAddress, JobIdentity, PartSource, SourceOrder
from weightsync.errors import SyncError
from weightsync.operator.publications import Gathering, gather
from weightsync.publishing import Fleet
from weightsync.torchjobs.job import Job
from weightsync.torchjobs.server import JobServer

CONTAINER_VARIABLE = "_WEIGHTSYNC_CONTAINER"


class Pod:
    def __init__(self, container=None):
        self.container, port = container or secrets.token_hex(6), free_port()
        self.address = JobAddress(f"http://127.0.0.1:{port}", "owner", "secret")
        self.server = JobServer(JobIdentity("owner", "build", "127.0.0.1", port, "secret"))
        self.server.job = self.job = Job()
        self.job.inbox.listen(f"\0weightsync-publish-{self.container}")
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.job.stop()
        self.server.shutdown()
        self.server.server_close()


class Desk:
    """A version counts as served once `serve` has been called with it."""

    def __init__(self, pods=1, serve=lambda version: None, interval=0.01):
        self.pods = [Pod() for _ in range(pods)]
        self.fleet, self.gathering = {}, Gathering()  # `fleet` overrides what trainers are told
        self.served, self._serve, self._closed = None, serve, threading.Event()
        self._thread = threading.Thread(target=self._run, args=(interval,), daemon=True)
        self._thread.start()

    def version(self):
        job = self.pods[0].job
        return job._source.get(job.state().source.chosen)

    def close(self):
        self._closed.set()
        self._thread.join()
        for pod in self.pods:
            pod.close()

    def _run(self, interval):
        while not self._closed.wait(interval):
            with contextlib.suppress(SyncError):
                self._pass([*self.pods])

    def _pass(self, pods):
        lead = pods[0].job
        if not (source := (state := lead.state()).source):
            lead.follow(SourceOrder(None, None, {}))
            return
        parts = [
            PartSource(part, f"pod-{number}", pod.address if number else None)
            for number, pod in enumerate(pods)
            for part in pod.job.state().parts
        ]
        self.gathering = gathering = gather(parts, source, None, time.time() + 60)
        if source.chosen and source.published[-1].mark != self.served:
            self._serve(lead._source.get(source.chosen))
            self.served = source.published[-1].mark
        marks = [each.mark for each in source.published if each.info in source.held]
        marks += filter(None, (state.assembling, gathering.assemble and gathering.assemble.mark))
        fleet = Fleet([], "a summary", 30, False, *[self.served] * 3, rejected=gathering.rejected)
        briefing = Briefing([each.key for each in marks], dataclasses.replace(fleet, **self.fleet))
        for pod in pods:
            if pod.job.inbox.stamp != briefing.stamp:
                pod.job.inbox.brief(briefing)
        if gathering.assemble and not state.assembling:
            lead.assemble(gathering.assemble)
