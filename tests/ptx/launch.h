// What a translated kernel is written in: PTX's types, and the instructions that C++ lacks.
#include <stdint.h>

typedef bool pred;
typedef uint8_t u8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;

// A register starts as anything on a GPU, so it must not start as zero here.
constexpr u64 UNSET = 0xa5a5a5a5a5a5a5a5;

// These must match gpu.py.
enum Right : u8 { READ = 1, WRITE = 2 };

void kernel(u32 block, u32 thread, u64 parameter);
[[noreturn]] void fault(const char* what, u64 value, int line);
// Faults unless the access is aligned to its whole size, and each of its bytes has these rights.
void* locate(u64 address, u32 bytes, u8 rights, int line);

// The pointer is volatile so that the compiler makes each access that the PTX does.
template <typename T>
volatile T* reach(u64 address, u32 count, u8 rights, int line) {
    return static_cast<T*>(locate(address, count * sizeof(T), rights, line));
}

// PTX's atomics are relaxed. A stronger order would hide the races of the accesses around one.
inline u32 atomic_xor(u64 address, u32 value, int line) {
    return __atomic_fetch_xor(reach<u32>(address, 1, READ | WRITE, line), value, __ATOMIC_RELAXED);
}

inline u32 divide(u32 a, u32 b, int line) {
    if (b == 0) fault("a division by zero of", a, line);
    return a / b;
}

inline pred invert(pred value) { return !value; }
template <typename T>
T invert(T value) {
    return ~value;
}

// PTX clamps a shift to the width of its register, where C++ leaves it undefined.
template <typename T>
T shift_left(T value, u32 bits) {
    return bits < 8 * sizeof(T) ? value << bits : 0;
}
template <typename T>
T shift_right(T value, u32 bits) {
    return bits < 8 * sizeof(T) ? value >> bits : value < 0 ? -1 : 0;
}
