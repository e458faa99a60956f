"""Translates the wanted kernels of a module, with the functions and variables that they reach.

The result exports one table, `cudrv_sim_table`: each kernel's entry, and then each wanted variable's address.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cudrv._compile import ptx
from cudrv._errors import CompileError
from cudrv._sim import devices
from cudrv._sim.translate import function
from cudrv._sim.translate.control import SYSTEM_CALLS
from cudrv._sim.translate.function import UnsupportedInstruction
from cudrv._sim.translate.operation import Place, Unsupported

_INDIRECT = "*"  # among the names that a function uses, a call through a pointer
_DYNAMIC_ALIGNMENT = 16
_ESCAPES = [f"\\{byte:o}" for byte in range(256)]

# A function's address is that of its row in a table, so that a call can tell it from any other number.
_FIND_FUNCTION = """
static inline const void* find_function(Thread& t, u64 address) {
    const u64 offset = address - u64(functions);
    if (offset >= sizeof functions || offset % 8 || !functions[offset / 8])
        fail(t, invalid_program_counter, "called through a pointer that leads to no function of its module");
    return functions[offset / 8];
}
"""


class Kernel(NamedTuple):
    parameter_offsets: list[int]
    shared_bytes: int  # of its static variables
    dynamic_start: int  # the address of its dynamic shared memory
    uses_heap: bool
    refusal: UnsupportedInstruction | None  # a kernel that has one has no entry


class Translation(NamedTuple):
    source: str
    kernels: list[Kernel]


def translate(module: ptx.Module, kernels: Sequence[str], variables: Sequence[str]) -> Translation:
    """Translate the symbols `kernels` and `variables`. Raises CompileError for a module that no device could load."""
    try:
        return _Translator(module, kernels, variables).run()
    except Unsupported as error:
        raise CompileError(f"The simulator cannot initialise a variable, because of {error}. Define it.") from None


class _Translator:
    def __init__(self, module: ptx.Module, kernels: Sequence[str], variables: Sequence[str]) -> None:
        self._module = module
        self._kernels = dict.fromkeys(kernels)
        self._variables = variables
        self._uses: dict[str, list[str]] = {}  # the names that each reachable function or variable mentions
        self._pointed_to: dict[str, int] = {}  # the functions whose address is taken, with their rows
        pending = [*kernels, *variables]
        while pending:
            if (name := pending.pop()) not in self._uses:
                self._uses[name] = list(dict.fromkeys(self._find_uses(name)))
                pending += self._uses[name]
        self._uses[_INDIRECT] = list(self._pointed_to)
        self._names = {name: f"g{index}" for index, name in enumerate(self._uses)}
        self._defined = [name for name in self._uses if self._is_defined(name)]
        self._headers = {"memory.h", "warps.h"}
        self._places = itertools.count()

    def _is_defined(self, name: str) -> bool:
        found = self._module.functions.get(name)
        return bool(found and found.body_span and (name in self._kernels or not found.is_kernel))

    def _find_uses(self, name: str) -> Iterable[str]:
        if name in self._module.variables:
            for relocation in self._module.variables[name].initializer.relocations:
                yield self._take_address(relocation.symbol)
        elif self._is_defined(name):
            for statement in self._module.functions[name].body.statements:
                if isinstance(statement, ptx.Instruction):
                    leaves = ptx.leaves(statement.operands)
                    names = [leaf.name for leaf in leaves if isinstance(leaf, ptx.Symbol) and not leaf.scope]
                    if statement.opcode == "call":
                        yield from names or [_INDIRECT]
                    else:
                        yield from map(self._take_address, names)

    def _take_address(self, name: str) -> str:
        if name in self._module.functions:
            self._pointed_to.setdefault(name, len(self._pointed_to))
        return name

    def _reach(self, kernel: str) -> list[str]:
        """The functions that the kernel may run, and the variables that they name."""
        reached, seen = [kernel], {kernel}
        for name in reached:
            if name not in self._module.variables:
                fresh = [used for used in self._uses[name] if used not in seen and not self._is_kernel(used)]
                reached += fresh
                seen.update(fresh)
        return reached

    def _is_kernel(self, name: str) -> bool:
        return name in self._module.functions and self._module.functions[name].is_kernel

    def _shared_variables(self, name: str) -> dict[tuple[str, ptx.Symbol], ptx.Variable]:
        """Find the shared variables that a function names, by declaring function ("" for the module) and symbol."""
        found = {(name, symbol): each for symbol, each in self._module.functions[name].body.variables.items()}
        found |= {
            ("", ptx.Symbol(used)): each for used in self._uses[name] if (each := self._module.variables.get(used))
        }
        return {key: each for key, each in found.items() if each.space == "shared"}

    def run(self) -> Translation:
        # A function is translated once, so its shared variables are at the same address in every kernel.
        # A kernel's other variables follow the last of those that it reaches.
        callees = [name for name in self._defined if not self._is_kernel(name)]
        common = _lay_out((self._shared_variables(name) for name in callees), {}, devices.RESERVED_SHARED)
        bodies = {name: self._translate(name, common) for name in callees}
        kernels = []
        for name in self._kernels:
            reached = self._reach(name)
            functions = [each for each in reached if self._is_defined(each)]
            shared = {key: each for user in functions for key, each in self._shared_variables(user).items()}
            start = _end({key: each for key, each in shared.items() if key in common}, common)
            addresses = common | _lay_out([shared], common, start)
            bodies[name] = self._translate(name, addresses)
            alignment = max([_DYNAMIC_ALIGNMENT, *(each.alignment for each in shared.values() if not each.size)])
            kernels.append(
                Kernel(
                    function.parameter_offsets(self._module.functions[name]),
                    sum(each.size for each in shared.values()),
                    devices.round_up(_end(shared, addresses), alignment),
                    "malloc" in reached or "free" in reached,
                    next(
                        (body for each in functions if isinstance(body := bodies[each], UnsupportedInstruction)), None
                    ),
                )
            )
        return Translation(self._source(bodies, kernels), kernels)

    def _translate(self, name: str, shared: dict[tuple[str, ptx.Symbol], int]) -> str | UnsupportedInstruction:
        places = {
            symbol: Place("shared", f"{shared[owner, symbol]}u" if each.size else "t.block.dynamic_start")
            for (owner, symbol), each in self._shared_variables(name).items()
        }
        around = function.Surroundings(self._locate, self._callee, places, self._places.__next__, self._headers)
        return function.translate_body(self._module.functions[name], around)

    def _locate(self, name: str) -> Place:
        if name in self._pointed_to:
            return Place("function", f"functions + {self._pointed_to[name]}")
        variable = self._module.variables.get(name)
        if variable is None or not variable.has_storage:
            raise Unsupported(f"the use of {name}, which is not defined here")
        return Place(variable.space, self._names[name])

    def _callee(self, name: str) -> str:
        """Return the C++ name of a function that is called, or "" for one that the driver provides."""
        if self._is_defined(name):
            return self._names[name]
        if name in SYSTEM_CALLS:
            return ""
        if "CDP" in name or name.startswith(("cudaLaunchDevice", "cudaGetParameterBuffer")):
            raise Unsupported("dynamic parallelism (a launch from a kernel)")
        raise Unsupported(f"the call of {name}, which is not defined here")

    def _source(self, bodies: dict[str, str | UnsupportedInstruction], kernels: Sequence[Kernel]) -> str:
        module, names = self._module, self._names
        runnable = {name: kernel for name, kernel in zip(self._kernels, kernels, strict=True) if not kernel.refusal}
        live = {
            each: body for name in runnable for each in self._reach(name) if isinstance(body := bodies.get(each), str)
        }
        stored = {name: each for name in self._uses if (each := module.variables.get(name)) and each.has_storage}
        rows = [
            f"(void*){names[name]}" if name in live and not self._is_kernel(name) else "0" for name in self._pointed_to
        ]
        constants = [f"a - u64({names[name]}) < {each.size}" for name, each in stored.items() if each.space == "const"]
        table = [f"(void*)run_threads<{names[name]}>" if name in runnable else "0" for name in self._kernels]
        table += [names[name] for name in self._variables]
        return "\n".join(
            [
                *(f'#include "{header}"' for header in sorted(self._headers)),
                *(
                    f"alignas({each.alignment}) static u8 {names[name]}[{max(each.size, 1)}];"
                    for name, each in stored.items()
                ),
                *(f"{function.heading(module.functions[name], names[name])};" for name in live),
                f"static const void* const functions[] = {{{', '.join([*rows, '0'])}}};",
                _FIND_FUNCTION,
                f"static inline bool is_constant(u64 a) {{ return {' || '.join([*constants, 'false'])}; }}",
                *(f"{function.heading(module.functions[name], names[name])} {body}" for name, body in live.items()),
                "__attribute__((constructor)) static void initialize() {",
                *(line for name, each in stored.items() for line in self._initialize(names[name], each.initializer)),
                "}",
                'extern "C" { __attribute__((visibility("default")))',
                f"const void* cudrv_sim_table[] = {{{', '.join([*table, '0'])}}}; }}\n",
            ]
        )

    def _initialize(self, name: str, initializer: ptx.Initializer) -> Iterable[str]:
        """A string compiles far faster than a list of numbers."""
        if data := initializer.data.rstrip(b"\0"):
            yield f'__builtin_memcpy({name}, "{"".join(map(_ESCAPES.__getitem__, data))}", {len(data)});'
        for offset, size, symbol, addend, first_byte in initializer.relocations:
            address = f"(u64({self._locate(symbol).address}) + {addend % 2**64}ull) >> {8 * first_byte}"
            yield f"{{u64 v = {address}; __builtin_memcpy({name} + {offset}, &v, {min(size, 8)});}}"


_Shared = dict[tuple[str, ptx.Symbol], ptx.Variable]
_Addresses = dict[tuple[str, ptx.Symbol], int]


def _lay_out(groups: Iterable[_Shared], placed: _Addresses, start: int) -> _Addresses:
    """Addresses from `start` on, for the static variables that are not yet `placed`."""
    addresses: _Addresses = {}
    for group in groups:
        for key, variable in group.items():
            if variable.size and key not in placed and key not in addresses:
                addresses[key] = devices.round_up(start, variable.alignment)
                start = addresses[key] + variable.size
    return addresses


def _end(variables: _Shared, addresses: _Addresses) -> int:
    ends = (addresses[key] + variable.size for key, variable in variables.items() if variable.size)
    return max(ends, default=devices.RESERVED_SHARED)
