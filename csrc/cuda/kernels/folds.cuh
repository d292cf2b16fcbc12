// What a reduction carries along a slice. `add` takes the element at a position, `merge` takes another
// thread's state, and a new state is that of an empty slice.
#ifndef DG_CUDA_KERNELS_FOLDS_CUH
#define DG_CUDA_KERNELS_FOLDS_CUH

#include "cuda/kernels/scalar.cuh"

template <class T, bool Mean> struct Total {
    T sum;
    static DG_INLINE Total empty() {
        return {0};
    }
    DG_INLINE void add(T x, Word) {
        sum += x;
    }
    DG_INLINE void merge(const Total &other) {
        sum += other.sum;
    }
    DG_INLINE T result(Word count) const {
        return Mean ? sum / (T)count : sum;
    }
};
template <class T> using Sum = Total<T, false>;
template <class T> using Mean = Total<T, true>;

template <class T, bool Largest> struct Extreme {
    T best;
    static DG_INLINE Extreme empty() {
        return {Largest ? lowest<T>() : highest<T>()};
    }
    DG_INLINE void add(T x, Word) {
        best = Largest ? dg_maximum(best, x) : dg_minimum(best, x);
    }
    DG_INLINE void merge(const Extreme &other) {
        add(other.best, 0);
    }
    DG_INLINE T result(Word) const {
        return best;
    }
};
template <class T> using Amax = Extreme<T, true>;
template <class T> using Amin = Extreme<T, false>;

// The first of equal maxima; a NaN beats everything.
template <class T> struct Argmax {
    T best;
    Word place;
    static DG_INLINE Argmax empty() {
        return {lowest<T>(), ~0ULL};
    }
    DG_INLINE void add(T x, Word position) {
        const bool tie = x == best || (x != x && best != best);
        if (tie ? position < place : x > best || x != x)
            *this = {x, position};
    }
    DG_INLINE void merge(const Argmax &other) {
        add(other.best, other.place);
    }
    DG_INLINE int64_t result(Word) const {
        return (int64_t)place;
    }
};

// The next three rescale their slice. `summary` is what `apply` needs of the whole of it.
template <class T> struct alignas(2 * sizeof(T)) Summary { T shift, scale; };

// A weight in an average, which need not be exact.
DG_INLINE float share(float part, float whole) {
    return __fdividef(part, whole);
}
DG_INLINE double share(double part, double whole) {
    return part / whole;
}

// Welford's running mean and sum of squared deviations, which a large mean does not spoil.
template <class T> struct Moments {
    T count, mean, squares;
    static DG_INLINE Moments empty() {
        return {0, 0, 0};
    }
    DG_INLINE void add(T x, Word) {
        const T deviation = x - mean;
        mean = ++count == 1 ? x : multiply_add(deviation, share((T)1, count), mean);
        squares = multiply_add(deviation, x - mean, squares);
    }
    DG_INLINE void merge(const Moments &other) {
        if (count == 0 || other.count == 0) {
            *this = pick(count == 0, other, *this);
            return;
        }
        const T deviation = other.mean - mean;
        const T step = deviation * share(other.count, count + other.count);
        squares += multiply_add(deviation * count, step, other.squares);
        mean += step;
        count += other.count;
    }
    DG_INLINE Summary<T> summary(double eps) const {
        return {mean, 1 / dg_sqrt(squares / count + (T)eps)};
    }
    static DG_INLINE T apply(Summary<T> s, T x) {
        return (x - s.shift) * s.scale;
    }
};

// The sum of squares, for an RMS norm.
template <class T> struct Squares {
    T count, sum;
    static DG_INLINE Squares empty() {
        return {0, 0};
    }
    DG_INLINE void add(T x, Word) {
        count++;
        sum = multiply_add(x, x, sum);
    }
    DG_INLINE void merge(const Squares &other) {
        count += other.count;
        sum += other.sum;
    }
    DG_INLINE Summary<T> summary(double eps) const {
        return {0, 1 / dg_sqrt(sum / count + (T)eps)};
    }
    static DG_INLINE T apply(Summary<T> s, T x) {
        return x * s.scale;
    }
};

// The maximum so far, and the sum of exp(x - maximum). A slice of -inf gives zeros if Safe, and otherwise
// NaNs.
template <class T, bool Safe> struct Exponentials {
    T top, sum;
    static DG_INLINE Exponentials empty() {
        return {lowest<T>(), 0};
    }
    DG_INLINE void merge(const Exponentials &other) {
        if (other.top == lowest<T>())
            return;
        const T decay = dg_exp(-dg_abs(other.top - top));
        sum = other.top > top ? multiply_add(sum, decay, other.sum) : multiply_add(other.sum, decay, sum);
        top = dg_maximum(top, other.top);
    }
    DG_INLINE void add(T x, Word) {
        merge({x, 1 + (x - x)});
    } // as in torch, +inf spoils its whole slice
    DG_INLINE Summary<T> summary(double) const {
        return Safe && top == lowest<T>() ? Summary<T>{0, 0} : Summary<T>{top, 1 / sum};
    }
    static DG_INLINE T apply(Summary<T> s, T x) {
        return dg_exp(x - s.shift) * s.scale;
    }
};
template <class T> using Softmax = Exponentials<T, false>;
template <class T> using SafeSoftmax = Exponentials<T, true>;

// Here the summary's `scale` is the logarithm of the sum.
template <class T> struct LogSoftmax {
    Softmax<T> exponentials;
    static DG_INLINE LogSoftmax empty() {
        return {Softmax<T>::empty()};
    }
    DG_INLINE void merge(const LogSoftmax &other) {
        exponentials.merge(other.exponentials);
    }
    DG_INLINE void add(T x, Word position) {
        exponentials.add(x, position);
    }
    DG_INLINE Summary<T> summary(double) const {
        return {exponentials.top, dg_log(exponentials.sum)};
    }
    static DG_INLINE T apply(Summary<T> s, T x) {
        return x - s.shift - s.scale;
    }
};

#endif
