// Compiles only if every row of TABLE is called as NVIDIA's header declares it.
#include <type_traits>

#include <cublasLt.h>
#include <cuda.h>
#include <cudnn.h>
#include <nvrtc.h>

#include TABLE

// Passed alike: the same size, and neither or both in a floating-point register. What is pointed at has to be
// of the same size too, where both sides say.
template <class T> constexpr size_t known_size() {
    using Plain = std::remove_cv_t<T>;
    return std::is_scalar_v<Plain> && !std::is_same_v<Plain, char>
               ? sizeof(std::conditional_t<std::is_scalar_v<T>, T, char>)
               : 0;
}
template <class A, class B> constexpr bool alike() {
    constexpr size_t a = known_size<std::remove_pointer_t<A>>(), b = known_size<std::remove_pointer_t<B>>();
    return sizeof(A) == sizeof(B) && std::is_floating_point_v<A> == std::is_floating_point_v<B> &&
           (a == 0 || b == 0 || a == b);
}
template <class R, class... Ours, class S, class... Theirs>
constexpr bool agree(R (*)(Ours...), S (*)(Theirs...)) {
    if constexpr (sizeof...(Ours) == sizeof...(Theirs))
        return alike<R, S>() && (alike<Ours, Theirs>() && ...);
    return false;
}

constexpr bool same_text(const char *a, const char *b) {
    return *a == *b && (!*a || same_text(a + 1, b + 1));
}
#define EXPANDED(name) #name
// A name that the header redefines is that of an older ABI.
#define CHECK_FUNCTION(result, name, parameters)                                     \
    static_assert(agree((result(*) parameters) nullptr, (decltype(&name))nullptr) && \
                      same_text(#name, EXPANDED(name)),                              \
                  #name);
#define CHECK_CONSTANT(name, value) static_assert(name == value, #name);

DG_DRIVER_FUNCTIONS(CHECK_FUNCTION)
DG_NVRTC_FUNCTIONS(CHECK_FUNCTION)
DG_CUBLASLT_FUNCTIONS(CHECK_FUNCTION)
DG_CUDNN_FUNCTIONS(CHECK_FUNCTION)
DG_CUDA_CONSTANTS(CHECK_CONSTANT)

static_assert(DG_MAPPED_HOST_MEMORY == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
static_assert(sizeof(dg_lt_choice) == sizeof(cublasLtMatmulHeuristicResult_t));
static_assert(offsetof(dg_lt_choice, workspace_bytes) ==
              offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize));
