// A kernel's printf and assert. They take no lock of stdio's, since a fault or a cancellation may cut them short.
#pragma once

#include <string.h>
#include <unistd.h>

#include "state.h"

struct Text {
    char data[16384];
    size_t length = 0;

    template <class... Values> void add(const char* format, Values... values) {
        const size_t room = sizeof data - length;
        const int wanted = snprintf(data + length, room, format, values...);
        if (wanted > 0) length += size_t(wanted) < room ? wanted : room - 1;
    }

    void send(int descriptor) const {
        for (ssize_t done = 0, written; size_t(done) < length; done += written)
            if ((written = write(descriptor, data + done, length - done)) < 0) return;
    }
};

// The compiler puts printf's arguments in a buffer, each at a multiple of its size.
struct Arguments {
    u64 address;
    s32 count;

    template <class T> T next() {
        address = (address + sizeof(T) - 1) / sizeof(T) * sizeof(T) + sizeof(T);
        count++;
        return ((const T*)address)[-1];
    }
};

// Returns the number of arguments, as CUDA's does.
static s32 print(u64 format, u64 buffer) {
    if (!format) return -1;
    Text text;
    Arguments arguments = {buffer, 0};
    for (const char* at = (const char*)format; *at;) {
        const int plain = strcspn(at, "%");
        text.add("%.*s", plain, at);
        if (!*(at += plain)) break;
        const char* start = at++;
        char conversion[96] = "%";
        size_t length = 1;
        bool wide = false;
        for (; *at && strchr("#+- .*0123456789hlzjt", *at) && length < 64; at++) {
            wide |= strchr("lzjt", *at) != nullptr;
            if (*at == '*') length += snprintf(conversion + length, 16, "%d", arguments.next<s32>());
            else conversion[length++] = *at;
        }
        const char kind = conversion[length] = *at;
        at += kind != 0;
        if (kind == '%') text.add("%s", "%");
        else if (!kind || !strchr("cdiouxXeEfFgGaAps", kind)) text.add("%.*s", int(at - start), start);
        else if (strchr("eEfFgGaA", kind)) text.add(conversion, arguments.next<f64>());
        else if (wide || kind == 'p' || kind == 's') text.add(conversion, arguments.next<u64>());
        else text.add(conversion, arguments.next<u32>());
    }
    text.send(STDOUT_FILENO);
    return arguments.count;
}

static void fail_assertion(u64 condition, u64 file, u32 line, u64 function) {
    const Cursor& cursor = self->block->cursor;
    const Triple b = cursor.view.index, t = cursor.indexes[cursor.running];
    Text text;
    text.add("%s:%u: %s: block: [%u,%u,%u], thread: [%u,%u,%u] Assertion `%s` failed.\n", (const char*)file, line,
             (const char*)function, b.x, b.y, b.z, t.x, t.y, t.z, (const char*)condition);
    text.send(STDERR_FILENO);
    fail(assertion_failed, "");
}
