"""One engine over two `EnginePod`s, each with a store, a bundle and a home folder of its own."""

from kvscope_runtime.contract import pod as layout
from tests.support.engine import EnginePod


class EngineGroup(EnginePod):
    """The leader. It is used like a single pod, and passes bundles and content on to `worker`."""

    def __init__(self, folder, *, flags, **options):
        flags = {"nnodes": 2, "shutdown-timeout": 60} | flags
        self.worker = EnginePod(folder / "worker", flags=flags, **options)
        super().__init__(folder / "leader", flags=flags, **options)
        for pod in (self, self.worker):
            pod.env |= {layout.ENV_POD_ADDRESS: pod.address, "HOME": str(pod.folder)}
        self.worker.env |= {
            layout.ENV_POD_NAME: "chat-0-1",
            layout.ENV_LEADER: "chat-0",
            layout.ENV_LEADER_ADDRESS: self.address,
        }

    def start(self):
        self.worker.start()
        super().start()

    def stop(self):
        self.worker.stop()
        super().stop()

    def add_content(self, files, *, everywhere=True):
        if everywhere:
            self.worker.add_content(files)
        return super().add_content(files)

    def mount(self, data):
        self.worker.mount(data)
        super().mount(data)
