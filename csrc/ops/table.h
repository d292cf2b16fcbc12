/* The op table: everything that the graph, the bindings and the back ends know about an op. */
#ifndef DG_OPS_TABLE_H
#define DG_OPS_TABLE_H

/* X(id, name, arity, kinds, flags, formula, derivatives...)
 *
 * `kinds` is FLOAT, NUMBER (integers too), BITS (integers and bool) or ANY. A formula gives one element
 * from the operands a, b and c, in the type T, for every back end. Its helpers are in ops/scalar.h.
 *
 * A derivative gives one operand's gradient from the operands, the result y and the result's gradient g, with
 * torch's choices at kinks. Its words are in ops/derivatives_elementwise.c. */
// clang-format off
#define DG_ELEMENTWISE_OPS(X) \
    X(CAST,         "cast",         1, ANY,    DG_PRIVATE | DG_CHEAP, a,        g) \
    X(NEG,          "neg",          1, NUMBER, 0,           -a,                 NEG(g)) \
    X(ABS,          "abs",          1, NUMBER, 0,           dg_abs(a), \
      MUL(g, SUB(OP(GT, a, N(0)), OP(LT, a, N(0))))) \
    X(ROUND,        "round",        1, NUMBER, 0,           dg_round(a),        ZERO) \
    X(FLOOR,        "floor",        1, NUMBER, 0,           dg_floor(a),        ZERO) \
    X(CEIL,         "ceil",         1, NUMBER, 0,           -dg_floor(-a),      ZERO) \
    X(SIGN,         "sign",         1, NUMBER, 0,           (T)((a > 0) - (a < 0)), ZERO) \
    X(SQUARE,       "square",       1, FLOAT,  DG_PRIVATE,  a * a,              MUL(g, ADD(a, a))) \
    X(CUBE,         "cube",         1, FLOAT,  DG_PRIVATE,  a * a * a,          MUL(g, MUL(N(3), SQUARE(a)))) \
    X(RECIPROCAL,   "reciprocal",   1, FLOAT,  DG_TO_FLOAT, 1 / a,              NEG(MUL(g, SQUARE(y)))) \
    X(EXP,          "exp",          1, FLOAT,  DG_TO_FLOAT, dg_exp(a),          MUL(g, y)) \
    X(LOG,          "log",          1, FLOAT,  DG_TO_FLOAT, dg_log(a),          DIV(g, a)) \
    X(EXPM1,        "expm1",        1, FLOAT,  DG_PRIVATE,  dg_expm1(a),        MUL(g, ADD(y, N(1)))) \
    X(LOG1P,        "log1p",        1, FLOAT,  DG_PRIVATE,  dg_log1p(a),        DIV(g, ADD(a, N(1)))) \
    X(SQRT,         "sqrt",         1, FLOAT,  DG_TO_FLOAT, dg_sqrt(a),         DIV(g, ADD(y, y))) \
    X(RSQRT,        "rsqrt",        1, FLOAT,  DG_TO_FLOAT, 1 / dg_sqrt(a), \
      MUL(MUL(g, N(-0.5)), OP(CUBE, y))) \
    X(SIN,          "sin",          1, FLOAT,  DG_TO_FLOAT, dg_sin(a),          MUL(g, OP(COS, a))) \
    X(COS,          "cos",          1, FLOAT,  DG_TO_FLOAT, dg_cos(a),          NEG(MUL(g, OP(SIN, a)))) \
    X(TANH,         "tanh",         1, FLOAT,  DG_TO_FLOAT, dg_tanh(a),         MUL(g, SUB(N(1), SQUARE(y)))) \
    X(SIGMOID,      "sigmoid",      1, FLOAT,  DG_TO_FLOAT, 1 / (1 + dg_exp(-a)), \
      MUL(g, MUL(y, SUB(N(1), y)))) \
    X(ERF,          "erf",          1, FLOAT,  DG_TO_FLOAT, dg_erf(a), \
      MUL(g, MUL(N(M_2_SQRTPI), OP(EXP, NEG(SQUARE(a)))))) \
    X(RELU,         "relu",         1, NUMBER, DG_CHEAP,    a < 0 ? 0 : a,      OP(GATE, y, g)) \
    X(SILU,         "silu",         1, FLOAT,  DG_PRIVATE,  a / (1 + dg_exp(-a)), \
      MUL(g, gated_slope(f, a, a))) \
    X(GELU,         "gelu",         1, FLOAT,  DG_PRIVATE,  a * dg_normal_cdf(a), MUL(g, gelu_slope(f))) \
    X(GELU_TANH,    "gelu_tanh",    1, FLOAT,  DG_PRIVATE, \
      a / (1 + dg_exp(a * ((T)-1.5957691216057308 - (T)0.07135481627260025 * a * a))), \
      MUL(g, gelu_tanh_slope(f))) \
    X(HARDSIGMOID,  "hardsigmoid",  1, FLOAT,  DG_PRIVATE,  dg_relu6(a + 3) * (1 / (T)6), \
      IF(OP(ABS, a), LT, N(3), DIV(g, N(6)), N(0))) \
    X(HARDSWISH,    "hardswish",    1, FLOAT,  DG_PRIVATE | DG_CHEAP, a * dg_relu6(a + 3) * (1 / (T)6), \
      IF(a, LE, N(-3), N(0), IF(a, GE, N(3), g, MUL(g, ADD(DIV(a, N(3)), N(0.5)))))) \
    X(ADD,          "add",          2, ANY,    DG_WIDE_SCALAR, a + b,           g, g) \
    X(SUB,          "sub",          2, NUMBER, DG_WIDE_SCALAR, a - b,           g, NEG(g)) \
    X(MUL,          "mul",          2, ANY,    DG_WIDE_SCALAR, a * b,           MUL(g, b), MUL(g, a)) \
    X(DIV,          "div",          2, FLOAT,  DG_WIDE_SCALAR | DG_TO_FLOAT, a / b, \
      DIV(g, b), NEG(MUL(g, DIV(DIV(a, b), b)))) \
    X(FLOOR_DIVIDE, "floor_divide", 2, NUMBER, DG_DIVIDES,  dg_floor_divide(a, b), ZERO, ZERO) \
    X(TRUNC_DIVIDE, "trunc_divide", 2, NUMBER, DG_DIVIDES | DG_PRIVATE, dg_trunc_divide(a, b), ZERO, ZERO) \
    X(REMAINDER,    "remainder",    2, NUMBER, DG_DIVIDES,  dg_remainder(a, b), \
      g, NEG(MUL(g, OP(FLOOR_DIVIDE, a, b)))) \
    X(POW,          "pow",          2, NUMBER, 0,           dg_pow(a, b), \
      IF(b, EQ, N(0), N(0), MUL(g, MUL(b, OP(POW, a, SUB(b, N(1)))))), MUL(g, exponent_slope(f))) \
    X(MAXIMUM,      "maximum",      2, ANY,    0,           dg_maximum(a, b), \
      share_of_winner(f, OP(LT, a, b)), share_of_winner(f, OP(GT, a, b))) \
    X(MINIMUM,      "minimum",      2, ANY,    0,           dg_minimum(a, b), \
      share_of_winner(f, OP(GT, a, b)), share_of_winner(f, OP(LT, a, b))) \
    X(GATE,         "gate",         2, FLOAT,  DG_PRIVATE,  a <= 0 ? 0 : b,     NONE, OP(GATE, a, g)) \
    X(PRELU,        "prelu",        2, FLOAT,  DG_PRIVATE | DG_WIDE_SCALAR, a > 0 ? a : a * b, \
      IF(a, GT, N(0), g, MUL(g, b)), IF(a, GT, N(0), N(0), MUL(g, a))) \
    X(EQ,           "eq",           2, ANY,    DG_COMPARES, a == b,             NONE) \
    X(NE,           "ne",           2, ANY,    DG_COMPARES, a != b,             NONE) \
    X(LT,           "lt",           2, ANY,    DG_COMPARES, a < b,              NONE) \
    X(LE,           "le",           2, ANY,    DG_COMPARES, a <= b,             NONE) \
    X(GT,           "gt",           2, ANY,    DG_COMPARES, a > b,              NONE) \
    X(GE,           "ge",           2, ANY,    DG_COMPARES, a >= b,             NONE) \
    X(BITWISE_AND,  "bitwise_and",  2, BITS,   0,           a & b,              NONE) \
    X(BITWISE_OR,   "bitwise_or",   2, BITS,   0,           a | b,              NONE) \
    X(BITWISE_XOR,  "bitwise_xor",  2, BITS,   0,           a ^ b,              NONE) \
    X(CLAMP,        "clamp",        3, FLOAT,  DG_PRIVATE,  dg_clamp(a, b, c), \
      IF(a, GT, b, IF(a, LT, c, g, N(0)), N(0))) \
    X(WHERE,        "where",        3, ANY,    DG_PRIVATE,  a != 0 ? b : c, \
      NONE, OP(WHERE, a, g, N(0)), OP(WHERE, a, N(0), g))

/* X(id, name, family, arity, kinds, flags). A family shares a shape rule and, in a back end, a kernel.
 * An arity of -1 is any number. ops/op.h describes each family's operands and attributes. */
#define DG_STRUCTURED_OPS(X) \
    X(FUSED,      "fused",      FUSED,      -1, ANY,    DG_GRAPH_ONLY) \
    X(BUNDLE,     "bundle",     BUNDLE,     -1, ANY,    DG_GRAPH_ONLY) \
    X(SUM,        "sum",        REDUCE,      1, ANY,    0) \
    X(MEAN,       "mean",       REDUCE,      1, FLOAT,  0) \
    X(AMAX,       "amax",       REDUCE,      1, ANY,    DG_SELECTS) \
    X(AMIN,       "amin",       REDUCE,      1, ANY,    DG_SELECTS) \
    X(ARGMAX,     "argmax",     REDUCE,      1, NUMBER, DG_SELECTS) \
    X(CUMSUM,     "cumsum",     SCAN,        1, ANY,    0) \
    X(SOFTMAX,    "softmax",    SOFTMAX,     1, FLOAT,  0) \
    X(LOG_SOFTMAX, "log_softmax", SOFTMAX,   1, FLOAT,  0) \
    X(LAYER_NORM, "layer_norm", NORM,        1, FLOAT,  DG_EPILOGUE) \
    X(RMS_NORM,   "rms_norm",   NORM,        1, FLOAT,  DG_EPILOGUE) \
    X(GROUP_NORM, "group_norm", NORM,        1, FLOAT,  DG_EPILOGUE) \
    X(MATMUL,     "matmul",     MATMUL,      2, NUMBER, DG_EPILOGUE) \
    X(CONV2D,     "conv2d",     CONV,        2, FLOAT,  DG_EPILOGUE) \
    X(CONV_TRANSPOSE2D, "conv_transpose2d", CONV, 2, FLOAT, DG_EPILOGUE) \
    X(ATTENTION,  "attention",  ATTENTION,  -1, FLOAT,  0) \
    X(MAX_POOL2D, "max_pool2d", POOL,        1, FLOAT,  0) \
    X(ARGMAX_POOL2D, "argmax_pool2d", POOL,  1, FLOAT,  0) \
    X(AVG_POOL2D, "avg_pool2d", POOL,        1, FLOAT,  0) \
    X(NEAREST,    "nearest",    RESIZE,      1, FLOAT,  0) \
    X(BILINEAR,   "bilinear",   RESIZE,      1, FLOAT,  0) \
    X(GATHER,     "gather",     GATHER,      2, ANY,    DG_MAY_FAIL) \
    X(SCATTER_ADD, "scatter_add", SCATTER,   2, FLOAT,  0) \
    X(PUT,        "put",        PUT,         3, ANY,    DG_MAY_FAIL) \
    X(CAT,        "cat",        CAT,        -1, ANY,    0) \
    X(INPUT,      "input",      STRUCTURE,   0, ANY,    DG_GRAPH_ONLY) \
    X(CONSTANT,   "constant",   STRUCTURE,   0, ANY,    DG_GRAPH_ONLY) \
    X(VIEW,       "view",       STRUCTURE,   1, ANY,    DG_GRAPH_ONLY) \
    X(UPDATE,     "update",     STRUCTURE,   2, ANY,    DG_GRAPH_ONLY) \
    X(DETACH,     "detach",     STRUCTURE,   1, ANY,    DG_GRAPH_ONLY) \
    X(ARRANGE,    "arrange",    STRUCTURE,   1, ANY,    DG_GRAPH_ONLY) \
    X(SNAPSHOT,   "snapshot",   STRUCTURE,   1, ANY,    DG_GRAPH_ONLY) \
    X(FOREIGN,    "foreign",    STRUCTURE,  -1, ANY,    DG_GRAPH_ONLY | DG_EFFECT) \
    X(RESULT,     "result",     STRUCTURE,   1, ANY,    DG_GRAPH_ONLY | DG_EFFECT) \
    X(CHECK,      "check",      STRUCTURE,   2, ANY,    DG_GRAPH_ONLY | DG_EFFECT) \
    X(OUTPUT,     "output",     STRUCTURE,   1, ANY,    DG_GRAPH_ONLY | DG_EFFECT) \
    X(STORE,      "store",      STRUCTURE,   2, ANY,    DG_GRAPH_ONLY | DG_EFFECT)

/* X(name, type, count): the attributes that ops draw on. Those that an op does not use are zero. */
#define DG_ATTRIBUTES(X) \
    X(dtype,         int64_t, 1) \
    X(index,         int64_t, 1) \
    X(axis,          int64_t, 1) \
    X(axes,          int64_t, 1) \
    X(groups,        int64_t, 1) \
    X(wrap,          int64_t, 1) \
    X(frozen,        int64_t, 1) \
    X(causal,        int64_t, 1) \
    X(ceil_mode,     int64_t, 1) \
    X(count_padding, int64_t, 1) \
    X(align_corners, int64_t, 1) \
    X(widens,        int64_t, 1) \
    X(converts,      int64_t, 1) \
    X(tf32,          int64_t, 1) \
    X(direct,        int64_t, 1) \
    X(accumulates,   int64_t, 1) \
    X(asserts,       int64_t, 1) \
    X(capturable,    int64_t, 1) \
    X(any_order,     int64_t, 1) \
    X(in_place,      int64_t, 1) \
    X(size,          int64_t, 2) \
    X(stride,        int64_t, 2) \
    X(padding,       int64_t, 2) \
    X(dilation,      int64_t, 2) \
    X(eps,           double,  1) \
    X(scale,         double,  1) \
    X(step,          double,  2)
// clang-format on

#endif
