"""SwiGLU, silu(gate) * x, as one fused torch.autograd.Function.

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


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if gate.shape != x.shape:
            raise ValueError(f"gate and x must have one shape, but have {gate.shape} and {x.shape}.")
        gate, x = gate.contiguous(), x.contiguous()
        ctx.save_for_backward(gate, x)
        y = torch.empty_like(x)
        launch("forward", gate, x, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, x = ctx.saved_tensors
        dgate, dx = torch.empty_like(gate), torch.empty_like(x)
        launch("backward", gate, x, dy.contiguous(), dgate, dx)
        return dgate, dx


def main(rows: int) -> None:
    simulated = cudrv.device().name == "cudrv simulator"
    device = f"cuda:{cudrv.device().ordinal}" if torch.cuda.is_available() and not simulated else "cpu"
    torch.manual_seed(0)

    few = [torch.randn(3, 5, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2)]
    torch.autograd.gradcheck(SwiGLU.apply, few)

    gate, x = (torch.randn(rows, 1024, device=device, requires_grad=True) for _ in range(2))
    y, expected = SwiGLU.apply(gate, x), torch.nn.functional.silu(gate) * x
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), (gate, x)), torch.autograd.grad(expected.sum(), (gate, x)))
    print(f"Matches PyTorch and passes gradcheck, with tensors on {device}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size for the simulator")
    main(4 if parser.parse_args().small else 4096)
