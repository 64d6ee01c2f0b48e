"""Storage for Ember-CSI: each volume is a file in $DISKS, on a loop device that ends with Ember."""

import fcntl
import os
import struct
from typing import Any, BinaryIO

from cinder.volume import driver  # type: ignore[import-not-found]
from os_brick.initiator.connectors.local import LocalConnector  # type: ignore[import-not-found]

LOOP_CTL_GET_FREE, LOOP_CONFIGURE, LOOP_SET_CAPACITY, AUTOCLEAR = 0x4C82, 0x4C0A, 0x4C07, 4
DEVICES: dict[str, BinaryIO] = {}


def path(thing: Any) -> str:
    return f"{os.environ['DISKS']}/{thing.id}"


def grow_device(_: Any, connection: dict[str, str]) -> int:
    with open(connection["device_path"], "rb") as device:
        fcntl.ioctl(device, LOOP_SET_CAPACITY)
        return device.seek(0, os.SEEK_END)


# Ember's library leaves this out for local devices.
LocalConnector.extend_volume = grow_device


class Driver(driver.BaseVD):  # type: ignore[misc]
    VERSION = "1"

    def create_volume(self, volume: Any) -> None:
        with open(path(volume), "wb") as file:
            file.truncate(volume.size << 30)

    def extend_volume(self, volume: Any, size: float) -> None:
        os.truncate(path(volume), int(size) << 30)

    def delete_volume(self, volume: Any) -> None:
        os.unlink(path(volume))

    def create_snapshot(self, snapshot: Any) -> None:
        # A copy by Python would fill the holes.
        os.spawnlp(os.P_WAIT, "cp", "cp", path(snapshot.volume), path(snapshot))

    def create_volume_from_snapshot(self, volume: Any, snapshot: Any) -> None:
        os.spawnlp(os.P_WAIT, "cp", "cp", path(snapshot), path(volume))

    def initialize_connection(self, volume: Any, connector: Any) -> dict[str, Any]:
        with open("/dev/loop-control") as control, open(path(volume), "r+b") as file:
            device = f"/dev/loop{fcntl.ioctl(control, LOOP_CTL_GET_FREE)}"
            DEVICES[volume.id] = open(device, "r+b")  # noqa: SIM115
            settings = struct.pack("I56xI240x", file.fileno(), AUTOCLEAR)
            fcntl.ioctl(DEVICES[volume.id], LOOP_CONFIGURE, settings)
        return {"driver_volume_type": "local", "data": {"device_path": device}}

    def terminate_connection(self, volume: Any, connector: Any, **_: Any) -> None:
        DEVICES.pop(volume.id, None)

    def get_volume_stats(self, refresh: bool = False) -> dict[str, int]:
        return {"free_capacity_gb": 100, "total_capacity_gb": 100}

    delete_snapshot = delete_volume
    check_for_setup_error = create_export = ensure_export = remove_export = lambda *_: None
