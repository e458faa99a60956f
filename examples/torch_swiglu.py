"""SwiGLU, silu(gate) * x, as one fused PyTorch operator that autograd and torch.compile understand.

CUDA tensors are used in place, on PyTorch's current stream. CPU tensors count as host arrays.
"""

import argparse
from typing import Any

import torch

import cudrv

C_TYPES = {torch.float32: "float", torch.float64: "double"}

kernels = cudrv.module(
    r"""
template <typename T> __device__ T sigmoid(T value) { return 1 / (1 + exp(-value)); }

template <typename T> __global__ void forward(const T* gate, const T* x, T* y, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < n) y[i] = gate[i] * sigmoid(gate[i]) * x[i];
}

template <typename T>
__global__ void backward(const T* gate, const T* x, const T* dy, T* dgate, T* dx, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i >= n) return;
    T s = sigmoid(gate[i]);
    dgate[i] = dy[i] * x[i] * s * (1 + gate[i] * (1 - s));
    dx[i] = dy[i] * gate[i] * s;
}""",
    [f"{name}<{c_type}>" for name in ("forward", "backward") for c_type in C_TYPES.values()],
)


def launch(name: str, *tensors: torch.Tensor) -> None:
    n = tensors[0].numel()
    kernels[f"{name}<{C_TYPES[tensors[0].dtype]}>"].over(n)(*tensors, n)


@torch.library.custom_op("example::swiglu", mutates_args=())
def swiglu(gate: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    y = result_for(gate, x)
    launch("forward", gate.contiguous(), x.contiguous(), y)
    return y


@torch.library.custom_op("example::swiglu_backward", mutates_args=())
def swiglu_backward(gate: torch.Tensor, x: torch.Tensor, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    dgate, dx = gradients_for(gate, x, dy)
    launch("backward", gate.contiguous(), x.contiguous(), dy.contiguous(), dgate, dx)
    return dgate, dx


# The compiler calls these two on tensors with no memory, to learn the shapes of the results.
@swiglu.register_fake
def result_for(gate: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if gate.shape != x.shape:
        raise ValueError(f"gate and x must have one shape, but have {gate.shape} and {x.shape}.")
    return x.new_empty(x.shape)


@swiglu_backward.register_fake
def gradients_for(gate: torch.Tensor, x: torch.Tensor, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return gate.new_empty(gate.shape), x.new_empty(x.shape)


def save_inputs(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs)


swiglu.register_autograd(lambda ctx, dy: swiglu_backward(*ctx.saved_tensors, dy), setup_context=save_inputs)


def main(rows: int) -> None:
    simulated = cudrv.device().name == "cudrv simulator"
    device = f"cuda:{cudrv.device().ordinal}" if torch.cuda.is_available() and not simulated else "cpu"
    torch.manual_seed(0)

    few = [torch.randn(3, 5, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2)]
    torch.autograd.gradcheck(swiglu, few)
    torch.library.opcheck(swiglu, tuple(few))

    gate, x = (torch.randn(rows, 1024, device=device, requires_grad=True) for _ in range(2))
    backend = "aot_eager" if device == "cpu" else "inductor"  # which on a CPU needs a C++ compiler, and half a minute
    compiled = torch.compile(lambda gate, x: swiglu(gate, x) + x, fullgraph=True, backend=backend)
    y, expected = compiled(gate, x), torch.nn.functional.silu(gate) * x + x
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), (gate, x)), torch.autograd.grad(expected.sum(), (gate, x)))
    print(f"Matches PyTorch and passes gradcheck and opcheck, with tensors on {device}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size for the simulator")
    main(4 if parser.parse_args().small else 4096)
