"""A run's scalars for TensorBoard. The training thread writes them, so that a full disk cannot block it."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

from samebits.tasks.base import Metrics

_log = logging.getLogger(__name__)


class Events:
    """Writes scalars to a TensorBoard log.

    Without a `folder`, nothing is written. TensorBoard forgets earlier events from `first_step` on.
    """

    def __init__(self, folder: Path | None, first_step: int) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog

        # tensorboardX takes a relative path that begins with `gs:` or `s3:` for a bucket.
        self._path = folder and folder.resolve() / f"events.out.tfevents.{time.time_ns():020}"
        self._writer: Any = None
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, group: str, scalars: Metrics, step: int) -> None:
        values = [
            {"tag": f"{group}/{name}", "simple_value": x}
            for name, x in scalars.items()
            if isinstance(x, float)
        ]
        if values:
            self._write(step=step, summary={"value": values})

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        if self._path is None:
            return
        try:
            if self._writer is None:
                self._path.parent.mkdir(exist_ok=True)
                self._writer = RecordWriter(str(self._path))
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()
        except OSError as error:
            _log.warning(
                "%s: cannot be written (%s), so TensorBoard's log ends here.", self._path, error.strerror
            )
            self._path = None

    def close(self) -> None:
        if self._writer is not None:
            with contextlib.suppress(OSError):
                self._writer.close()
