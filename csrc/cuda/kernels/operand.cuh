// How a kernel reaches memory. It numbers its elements in some order of the axes, and a thread takes V
// neighbours at a time: its lanes. Each operand turns such a number into an address of its own.
//
// A kernel's one parameter, `k`, is a generated struct of these (cuda/source.h). Sizes and strides are values
// in it, so one compiled kernel serves every shape. It also gives `Index`, which is 32 bits wide wherever
// that is enough, `V`, and `finish(i, lanes)`, which runs the step's elementwise chain on a result and stores
// it.
#ifndef DG_CUDA_KERNELS_OPERAND_CUH
#define DG_CUDA_KERNELS_OPERAND_CUH

#include "cuda/kernels/scalar.cuh"

enum { BLOCK = 256, WARP = 32 };

template <class T, int V> struct Lanes { T at[V]; };

// The same, for moving with 16-byte instructions.
template <class T, int V> struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Packet {
    Lanes<T, V> lanes;
};

// For a 32-bit Index, the word is a multiplier and a shift. Dividends are below 2^31.
struct Divisor {
    Word word;
    DG_INLINE unsigned divide(unsigned n) const {
        return (__umulhi(n, (unsigned)word) + n) >> (word >> 32);
    }
    DG_INLINE Word divide(Word n) const {
        return n / word;
    }
};

// An element's offset, over Outer + 1 axes. Each step along an outer axis adds a correction, which may wrap,
// to what the inner ones give. So no remainder is needed, and the divisions do not wait for each other.
template <int Outer> struct Walk {
    Walk<Outer - 1> inner;
    Divisor inner_count;
    Word correction;
    template <class I> DG_INLINE I operator()(I i) const {
        return inner(i) + inner_count.divide(i) * (I)correction;
    }
};
template <> struct Walk<0> {
    Word stride;
    template <class I> DG_INLINE I operator()(I i) const {
        return i * (I)stride;
    }
};

// Where a thread's lanes lie: side by side and aligned, all in one place, or anywhere.
enum Access { PACKED, SAME, SCATTERED };

template <class T, int V, Access How, int Outer> struct Operand {
    typedef T Element;
    T *data;
    Walk<Outer> offset;

    template <class I> DG_INLINE Lanes<T, V> load(I i, I shift = 0) const {
        if constexpr (How == PACKED) {
            const Packet<T, V> packet = *(const Packet<T, V> *)(data + (offset(i) + shift));
            return packet.lanes;
        } else {
            Lanes<T, V> lanes;
#pragma unroll
            for (int l = 0; l < V; l++)
                lanes.at[l] = data[offset(How == SAME ? i : i + l) + shift];
            return lanes;
        }
    }

    template <class I> DG_INLINE void store(I i, const Lanes<T, V> &lanes, I shift = 0) const {
        if constexpr (How == PACKED) {
            *(Packet<T, V> *)(data + (offset(i) + shift)) = Packet<T, V>{lanes};
        } else {
#pragma unroll
            for (int l = 0; l < V; l++)
                data[offset(i + l) + shift] = lanes.at[l];
        }
    }
};

// For kernels with one thread to each V elements: this thread's first.
template <class K> DG_INLINE typename K::Index own_element() {
    return ((typename K::Index)blockIdx.x * BLOCK + threadIdx.x) * K::V;
}

#endif
