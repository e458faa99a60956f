"""A fake libcuda that runs the user's kernels on the host. See docs/simulator.md."""

from cudrv._sim.devices import DeviceSpec
from cudrv._sim.simulator import Simulator, shared
from cudrv._sim.textures import Texture

__all__ = ["DeviceSpec", "Simulator", "Texture", "shared"]
