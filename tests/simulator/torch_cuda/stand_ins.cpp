#include "stand_ins.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/ConvUtils.h>

#include <iterator>
#include <map>
#include <sstream>

using at::Tensor;
using torch::jit::Stack;

static Tensor plus(const Tensor &x, const Tensor &optional) {
    return optional.defined() ? x + optional : x;
}

// ---- Convolution ----

static std::vector<int64_t> sizes(const Call &call, const char *name) {
    return call[name].toIntVector();
}

static Stack convolution_values(const Call &call) {
    const Tensor x = call.tensor("self");
    const bool transposed = !call["output_padding"].isNone();
    const int64_t groups = call["groups"].toOptional<int64_t>().value_or(x.size(1)); // else it is depthwise
    return {at::convolution(x, call.tensor("weight"), call.tensor("bias"), sizes(call, "stride"),
                            sizes(call, "padding"), sizes(call, "dilation"), transposed,
                            transposed ? sizes(call, "output_padding") : std::vector<int64_t>(x.dim() - 2),
                            groups)};
}

static Stack convolution_results(const Call &call) {
    const Tensor x = call.tensor("self"), weight = call.tensor("weight");
    TORCH_CHECK(x.options().type_equal(weight.options()), "Input type (", x.toString(), ") and weight type (",
                weight.toString(), ") should be the same");
    const auto padding = sizes(call, "padding"), stride = sizes(call, "stride"),
               dilation = sizes(call, "dilation");
    const auto shape =
        call["output_padding"].isNone()
            ? at::native::conv_output_size(x.sizes(), weight.sizes(), padding, stride, dilation)
            : at::native::conv_input_size(x.sizes(), weight.sizes(), padding, sizes(call, "output_padding"),
                                          stride, dilation, call["groups"].toInt());
    return {at::empty(shape, x.options(), at::native::cudnn_conv_suggest_memory_format(x, weight))};
}

static Stack convolution_backward_values(const Call &call) {
    const auto [input, weight, bias] = at::convolution_backward(
        call.tensor("grad_output"), call.tensor("input"), call.tensor("weight"), std::nullopt,
        sizes(call, "stride"), sizes(call, "padding"), sizes(call, "dilation"), call["transposed"].toBool(),
        sizes(call, "output_padding"), call["groups"].toInt(), {true, true, false});
    return {input, weight, call.tensor("grad_output").transpose(0, 1).flatten(1).sum(1)};
}

static Stack convolution_backward_results(const Call &call) {
    const Tensor x = call.tensor("input"), weight = call.tensor("weight");
    const auto format = at::native::cudnn_conv_suggest_memory_format(x, weight);
    const auto wanted = call["output_mask"].toBoolList();
    return {wanted[0] ? at::empty_like(x, format) : Tensor(),
            wanted[1] ? at::empty_like(weight, format) : Tensor(),
            wanted[2] ? x.new_empty({call.tensor("grad_output").size(1)}) : Tensor()};
}

// ---- Batch norm ----

// Unlike the CPU's kernel, CUDA's gives the statistics in evaluation too.
static Stack batch_norm_values(const Call &call, double momentum, double epsilon) {
    const Tensor mean = call.tensor("running_mean"), variance = call.tensor("running_var");
    const bool training = call["training"].toBool();
    const auto [y, batch_mean, batch_scale] =
        at::native_batch_norm(call.tensor("input"), call.tensor("weight"), call.tensor("bias"), mean,
                              variance, training, momentum, epsilon);
    return training ? Stack{y, batch_mean, batch_scale}
                    : Stack{y, mean.clone(), (variance + epsilon).rsqrt()};
}

static Stack native_batch_norm_values(const Call &call) {
    return batch_norm_values(call, call["momentum"].toDouble(), call["eps"].toDouble());
}

static Stack cudnn_batch_norm_values(const Call &call) {
    Stack values =
        batch_norm_values(call, call["exponential_average_factor"].toDouble(), call["epsilon"].toDouble());
    values.emplace_back(Tensor());
    return values;
}

static Stack cudnn_batch_norm_results(const Call &call) {
    const Tensor x = call.tensor("input"), weight = call.tensor("weight");
    const int64_t statistics = call["training"].toBool() ? x.size(1) : 0;
    return {at::empty(x.sizes(), x.options(), x.suggest_memory_format()), weight.new_empty({statistics}),
            weight.new_empty({statistics}), x.new_empty({0}, at::kByte)};
}

static Stack cudnn_batch_norm_backward_values(const Call &call) {
    const auto [input, weight, bias] = at::native_batch_norm_backward(
        call.tensor("grad_output"), call.tensor("input"), call.tensor("weight"), {}, {},
        call.tensor("save_mean"), call.tensor("save_var"), true, call["epsilon"].toDouble(),
        {true, true, true});
    return {input, weight, bias};
}

static Stack cudnn_batch_norm_backward_results(const Call &call) {
    const Tensor x = call.tensor("input"), weight = call.tensor("weight");
    return {at::empty_like(x, x.suggest_memory_format()), at::empty_like(weight), at::empty_like(weight)};
}

// ---- Sampling ----

static Stack grid_sampler_values(const Call &call) {
    return {at::grid_sampler_2d(call.tensor("self"), call.tensor("grid"), 0, 0, true)};
}

static Stack grid_sampler_results(const Call &call) {
    const Tensor x = call.tensor("self"), grid = call.tensor("grid");
    return {x.new_empty({x.size(0), x.size(1), grid.size(1), grid.size(2)})};
}

// ---- Dropout ----

at::Generator generator_for(uint64_t seed, uint64_t offset) {
    const uint64_t mixed = c10::hash_combine(seed * 0x9E3779B97F4A7C15, offset);
    return at::detail::createCPUGenerator(mixed ^ (mixed >> 32)); // it uses only the low half
}

static Tensor kept(const Tensor &like, double rate, const std::optional<at::Generator> &generator) {
    return at::empty_like(like, at::kBool).bernoulli_(1 - rate, generator);
}

static Stack dropout_values(const Call &call) {
    const Tensor x = call.tensor("input");
    const double rate = call["p"].toDouble();
    const Tensor mask = kept(x, rate, call.generator);
    return {x * mask * (1 / (1 - rate)), mask};
}

// ---- Attention ----

static Tensor for_each_head(const Call &call, const char *name) {
    return call.tensor(name).repeat_interleave(call.tensor("query").size(1) / call.tensor(name).size(1), 1);
}

static double scale_of(const Call &call) {
    return call["scale"].toOptional<double>().value_or(1 / std::sqrt(call.tensor("query").size(3)));
}

// Flash attention aligns a causal mask with the last key, and the others with the first.
static Tensor scores_of(const Call &call, bool is_flash) {
    Tensor scores = plus(call.tensor("query").matmul(for_each_head(call, "key").mT()) * scale_of(call),
                         call.tensor("attn_bias"));
    if (call["is_causal"].toBool()) {
        const int64_t queries = scores.size(2), keys = scores.size(3);
        scores.masked_fill_(at::ones({queries, keys}, at::kBool).triu(1 + (is_flash ? keys - queries : 0)),
                            -INFINITY);
    }
    return scores;
}

// The result, and the logarithm of each query's sum of weights.
static std::pair<Tensor, Tensor> attend(const Call &call, bool is_flash) {
    TORCH_CHECK(!call["return_debug_mask"].toOptional<bool>().value_or(false), "there is no debug mask");
    const Tensor scores = scores_of(call, is_flash);
    Tensor weights = at::_safe_softmax(scores, -1);
    if (const double rate = call["dropout_p"].toDouble(); rate > 0)
        weights = weights * kept(weights, rate, call.generator) / (1 - rate);
    return {weights.matmul(for_each_head(call, "value")), scores.logsumexp(-1)};
}

// These use the forward pass's sums and seeds, so that wrong ones show.
static Stack attend_backward(const Call &call, const Tensor &g, bool is_flash,
                             const at::Generator &generator) {
    const Tensor sums = call.tensor("logsumexp").flatten(2).narrow(2, 0, g.size(2));
    const Tensor weights = (scores_of(call, is_flash) - sums.unsqueeze(3)).exp();
    Tensor factors = at::ones_like(weights);
    if (const double rate = call["dropout_p"].toDouble(); rate > 0)
        factors = factors * kept(weights, rate, generator) / (1 - rate);
    const Tensor of_scores =
        weights * (g.matmul(call.tensor("value").mT()) * factors - (g * call.tensor("out")).sum(3, true));
    return {of_scores.matmul(call.tensor("key")) * scale_of(call),
            of_scores.mT().matmul(call.tensor("query")) * scale_of(call), (weights * factors).mT().matmul(g),
            of_scores};
}

static Stack efficient_attention_backward_values(const Call &call) {
    const auto number = [&](const char *name) { return call.tensor(name).item<int64_t>(); };
    return attend_backward(call, call.tensor("grad_out_"), false,
                           generator_for(number("philox_seed"), number("philox_offset")));
}

template <bool is_flash> static Stack fused_attention_backward_values(const Call &call) {
    TORCH_CHECK(call["max_q"].toInt() == call.tensor("query").size(2) &&
                call["max_k"].toInt() == call.tensor("key").size(2));
    const auto seed = call.tensor("philox_seed").view(at::kLong).flatten()[0].item<int64_t>();
    Stack gradients =
        attend_backward(call, call.tensor("grad_out"), is_flash, at::detail::createCPUGenerator(seed));
    gradients.pop_back(); // the mask's
    return gradients;
}

static Stack cudnn_attention_backward_results(const Call &call) {
    return {at::empty_like(call.tensor("query")), at::empty_like(call.tensor("key")),
            at::empty_like(call.tensor("value"))};
}

template <bool is_flash> static Stack fused_attention_values(const Call &call) {
    const auto [y, sums] = attend(call, is_flash);
    const auto number = static_cast<int64_t>(call.generator ? call.generator->current_seed() : 0);
    const Tensor seed =
        at::full(is_flash ? std::vector<int64_t>{2} : std::vector<int64_t>{}, number, at::kLong);
    return {y, sums, Tensor(), Tensor(), 0, 0, seed, Tensor(), Tensor()};
}

static Stack efficient_attention_values(const Call &call) {
    const auto [y, sums] = attend(call, false);
    const int64_t padding = -sums.size(2) & 31;
    return {y, at::constant_pad_nd(sums, {0, padding}, INFINITY), Tensor(), Tensor()};
}

// The result's axes lie in the order of the query's.
static Stack cudnn_attention_results(const Call &call) {
    const Tensor query = call.tensor("query");
    const int64_t batch = query.size(0), heads = query.size(1), queries = query.size(2);
    const int64_t width = call.tensor("value").size(3);
    std::vector<int64_t> order = {0, 1, 2, 3};
    std::ranges::stable_sort(order, std::greater(), [&](int64_t axis) { return query.stride(axis); });
    const Tensor y = width == query.size(3)
                         ? at::empty_like(query)
                         : at::empty_permuted({batch, heads, queries, width}, order, query.options());
    const Tensor sums = call["compute_log_sumexp"].toBool()
                            ? query.new_empty({batch, heads, queries, 1}, at::kFloat)
                            : Tensor();
    const auto seed = [&] { return query.new_empty({}, at::kLong); };
    return {y, sums, Tensor(), Tensor(), queries, call.tensor("key").size(2), seed(), seed(), Tensor()};
}

// ---- Recurrent cells ----

static Tensor gates(const Call &call, const std::string &side) {
    return plus(call.tensor((side + "_gates").c_str()), call.tensor((side + "_bias").c_str()));
}

static Stack gru_cell_values(const Call &call) {
    const auto x = gates(call, "input").chunk(3, 1), h = gates(call, "hidden").chunk(3, 1);
    const Tensor candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
    return {candidate + (x[1] + h[1]).sigmoid() * (call.tensor("hx") - candidate), Tensor()};
}

static Stack lstm_cell_values(const Call &call) {
    const auto gate = (gates(call, "input") + gates(call, "hidden")).chunk(4, 1);
    const Tensor cell = gate[1].sigmoid() * call.tensor("cx") + gate[0].sigmoid() * gate[2].tanh();
    return {gate[3].sigmoid() * cell.tanh(), cell, Tensor()};
}

// ---- The table ----

// With every overload. They read what their own kernels wrote; or their side results differ from the CPU's;
// or they call cuDNN, cuFFT or cuSOLVER.
static const char *const WAITING_OPS = R"(
    equal nonzero _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive bincount mode nms
    linalg_matrix_exp

    _embedding_bag _embedding_bag_forward_only

    _fft_r2c _fft_c2r _fft_c2c linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex
    _linalg_solve_ex linalg_solve_triangular
)";

const StandIn &stand_in_for(const c10::OperatorName &name) {
    static const std::map<std::string, StandIn> stand_ins = {
        {"cudnn_convolution", {convolution_values, convolution_results}},
        {"cudnn_convolution_transpose", {convolution_values, convolution_results}},
        {"convolution_backward", {convolution_backward_values, convolution_backward_results}},
        {"_scaled_dot_product_efficient_attention_backward", {efficient_attention_backward_values}},
        {"_scaled_dot_product_flash_attention_backward", {fused_attention_backward_values<true>}},
        {"_scaled_dot_product_cudnn_attention_backward",
         {fused_attention_backward_values<false>, cudnn_attention_backward_results}},
        {"_conv_depthwise2d", {convolution_values}},
        {"conv_depthwise3d", {convolution_values}},
        {"native_batch_norm", {native_batch_norm_values}},
        {"_native_batch_norm_legit", {native_batch_norm_values}},
        {"cudnn_batch_norm", {cudnn_batch_norm_values, cudnn_batch_norm_results}},
        {"cudnn_batch_norm_backward", {cudnn_batch_norm_backward_values, cudnn_batch_norm_backward_results}},
        {"cudnn_grid_sampler", {grid_sampler_values, grid_sampler_results}},
        {"native_dropout", {dropout_values}},
        {"_scaled_dot_product_flash_attention", {fused_attention_values<true>}},
        {"_scaled_dot_product_efficient_attention", {efficient_attention_values}},
        {"_scaled_dot_product_cudnn_attention", {fused_attention_values<false>, cudnn_attention_results}},
        {"_thnn_fused_gru_cell", {gru_cell_values}},
        {"_thnn_fused_lstm_cell", {lstm_cell_values}},
    };
    static const StandIn nothing, waiting = {.waits = true};
    const std::string base = name.name.substr(name.name.find("::") + 2);
    if (const auto found = stand_ins.find(base); found != stand_ins.end() && name.overload_name.empty())
        return found->second;
    return is_among(base, WAITING_OPS) ? waiting : nothing;
}

bool is_among(const std::string &word, const char *words) {
    std::istringstream stream(words);
    const std::istream_iterator<std::string> first(stream), end;
    return std::find(first, end, word) != end;
}
