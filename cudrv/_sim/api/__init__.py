"""The driver's functions, under their C names.

Each takes the `Machine` and then the C arguments, runs under the simulator's lock, and fails by raising
`Refusal` before it has changed anything. It returns None for success, a status, an `Operation` that
the call blocks on, or a `Then`; the waiting is done with the lock released.
"""

from collections.abc import Callable

from cudrv._sim.api import contexts, graphs, kernels, memory, streams, textures
from cudrv._sim.api.outcome import Outcome

FUNCTIONS: dict[str, Callable[..., Outcome]] = {
    name: function
    for module in (contexts, graphs, kernels, memory, streams, textures)
    for name, function in vars(module).items()
    if name.startswith("cu")
}
