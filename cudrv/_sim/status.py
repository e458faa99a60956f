"""How a simulated call fails, and the words for each status."""

from enum import IntEnum

from cudrv._driver.abi import Status


class Refusal(Exception):
    """Ends a driver call with a status. It never leaves the simulator."""

    def __init__(self, status: int) -> None:
        self.status = int(status)


class Fault(Exception):
    """Queued work went wrong in a way that ends its context."""

    def __init__(self, status: int, violation: str | None = None) -> None:
        self.status = int(status)
        self.violation = violation


class OtherStatus(IntEnum):
    """Statuses that the real driver returns and that cudrv itself has no name for."""

    ILLEGAL_STATE = 401
    STREAM_CAPTURE_MERGE = 902
    STREAM_CAPTURE_UNMATCHED = 903
    STREAM_CAPTURE_UNJOINED = 904
    STREAM_CAPTURE_ISOLATION = 905
    STREAM_CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    STREAM_CAPTURE_WRONG_THREAD = 908


_ALL = (*Status, *OtherStatus)
NAMES = {int(status): f"CUDA_ERROR_{status.name}".encode() for status in _ALL} | {0: b"CUDA_SUCCESS"}
DESCRIPTIONS = {int(status): status.name.lower().replace("_", " ").encode() for status in _ALL}


def require(condition: object, status: int = Status.INVALID_VALUE) -> None:
    if not condition:
        raise Refusal(status)
