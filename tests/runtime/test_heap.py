"""The heap behind a kernel's malloc and new. It belongs to the context, so each test has a process of its own."""

PROGRAM = '''
import cudrv, numpy as np
chain = cudrv.kernel("""struct Node { Node* next; int weight[16000]; };
__global__ void chain(int* sum, int length) {
    Node* head = nullptr;
    for (int i = 0; i < length; i++) { Node* node = new Node; node->next = head; node->weight[0] = 1; head = node; }
    while (head) { Node* node = head; *sum += node->weight[0]; head = node->next; delete node; }
}""")

def run():
    chain[1, 1](total := np.zeros(1, np.int32), 150)  # 9 MiB
    print(total.item())

def attempt(action, **keywords):
    try:
        action(**keywords)
    except cudrv.Error as error:
        print(error)
'''


def test_a_kernel_that_outgrows_the_heap_is_told_of_the_setting(python):
    result = python(PROGRAM + "attempt(run)")
    assert "In chain there is a malloc or a new" in result.stdout, result
    assert "heap_size" in result.stdout


def test_the_setting_gives_room(python):
    result = python(PROGRAM + "run(); cudrv.state.State().close(); run()", CUDRV_HEAP_SIZE="64MiB")
    assert result.stdout.split() == ["150", "150"], result


def test_a_size_that_cannot_be_had_is_refused(python):
    steps = """
cudrv.configure(heap_size="64MiB")
cudrv.device()
attempt(cudrv.configure, heap_size="4000GiB")
run()
attempt(cudrv.configure, heap_size="128MiB")
"""
    too_large, total, too_late = python(PROGRAM + steps, CUDRV_DEVICE="sim").stdout.splitlines()
    assert "allows a heap of at most 4 GiB" in too_large
    assert total == "150"
    assert too_late.startswith("heap_size cannot change from 64 MiB to 128 MiB")
    assert "before the first launch" in too_late
