"""DeviceArray. Stored pickles call `asarray` by this module's name."""

from cudrv._array.device_array import asarray as asarray
