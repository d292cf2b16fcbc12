#include "job.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>

#include <iostream>

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

static bool holds_tensors(const IValue &value) {
    return value.isTensorList() || value.isOptionalTensorList();
}

IValue map_tensors(const IValue &value, const std::function<Tensor(const Tensor &)> &change) {
    if (value.isTensor() && value.toTensor().defined())
        return change(value.toTensor());
    if (!holds_tensors(value))
        return value;
    c10::impl::GenericList changed(value.toList().elementType());
    for (const IValue &item : value.toListRef())
        changed.push_back(map_tensors(item, change));
    return changed;
}

static void append_tensors(const IValue &value, std::vector<Tensor> &tensors) {
    if (value.isTensor())
        tensors.push_back(value.toTensor());
    else if (holds_tensors(value))
        for (const IValue &item : value.toListRef())
            append_tensors(item, tensors);
}

// Batch norm writes its running statistics without its schema saying so.
static bool is_written(const c10::FunctionSchema &schema, c10::ArrayRef<IValue> arguments, size_t position) {
    const c10::Argument &argument = schema.arguments()[position];
    if (argument.alias_info())
        return argument.alias_info()->isWrite();
    const auto training = schema.argumentIndexWithName("training");
    return argument.name().starts_with("running_") && (!training || arguments[*training].toBool());
}

std::vector<Tensor> written_tensors(const c10::FunctionSchema &schema, c10::ArrayRef<IValue> arguments,
                                    c10::ArrayRef<IValue> results) {
    std::vector<Tensor> tensors;
    for (size_t i = 0; i < arguments.size(); i++)
        if (is_written(schema, arguments, i))
            append_tensors(arguments[i], tensors);
    for (size_t i = 0; i < results.size(); i++)
        if (!schema.returns()[i].alias_info())
            append_tensors(results[i], tensors);
    return tensors;
}

Stack run_on_cpu(const c10::OperatorHandle &op, const StandIn &stand_in, Stack arguments,
                 const std::optional<at::Generator> &generator) {
    const c10::FunctionSchema &schema = op.schema();
    if (stand_in.values)
        return stand_in.values({schema, arguments, generator});
    if (const auto position = schema.argumentIndexWithName("generator"))
        arguments[*position] = generator;
    else
        TORCH_CHECK(!generator, "its draws cannot be seeded");
    if (const auto position = schema.argumentIndexWithName("half_to_float")) // the CPU lacks it
        arguments[*position] = false;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
    return arguments;
}

// ---- Device memory ----

struct IllegalAddress {};

static void *readable(CUcontext context, const void *address, size_t bytes) {
    void *found = simulated.simulator_bytes(context, reinterpret_cast<CUdeviceptr>(address), bytes);
    if (!found)
        throw IllegalAddress();
    return found;
}

static Tensor laid_over(const void *address, const Tensor &like) {
    const Tensor result = at::for_blob(const_cast<void *>(address), like.sizes())
                              .strides(like.strides())
                              .options(like.scalar_type())
                              .target_device(at::Device(at::kCPU))
                              .make_tensor();
    result._set_conj(like.is_conj());
    result._set_neg(like.is_neg());
    return result;
}

static Tensor held(const Tensor &tensor) {
    if (tensor.is_cuda() && tensor.numel() > 0)
        return laid_over(tensor.const_data_ptr(), tensor);
    Tensor copy = at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
    if (tensor.numel() > 0)
        copy.copy_(tensor);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
}

// The inverse of `held`, for running work.
static Tensor opened(CUcontext context, const Tensor &tensor) {
    if (tensor.storage().allocator())
        return tensor;
    return laid_over(readable(context, tensor.const_data_ptr(), tensor.storage().nbytes()), tensor);
}

// ---- Draws ----

static bool draws(const c10::OperatorHandle &op, c10::ArrayRef<IValue> arguments) {
    const auto dropout = op.schema().argumentIndexWithName("dropout_p");
    return op.hasTag(at::Tag::nondeterministic_seeded) && (!dropout || arguments[*dropout].toDouble() > 0);
}

// The op's own code advances the generator.
static at::PhiloxCudaState peek_at_generator(const c10::OperatorHandle &op, c10::ArrayRef<IValue> arguments) {
    const auto position = op.schema().argumentIndexWithName("generator");
    const auto given = position ? arguments[*position].toOptional<at::Generator>() : std::nullopt;
    auto *generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
        given, at::cuda::detail::getDefaultCUDAGenerator());
    const std::lock_guard lock(generator->mutex_);
    return generator->philox_cuda_state(0);
}

// A captured op reads its seed and offset from the device, so a graph draws what eager draws.
static at::Generator generator_at(CUcontext context, const at::PhiloxCudaState &state) {
    const auto read = [&](at::PhiloxCudaState::Payload word) {
        return state.captured_ ? *static_cast<uint64_t *>(readable(context, word.ptr, sizeof word.val))
                               : word.val;
    };
    return generator_for(read(state.seed_), read(state.offset_) + state.offset_intragraph_);
}

// ---- Jobs ----

// Made as the library loads, before any mode or autocast is on.
static const auto *const plain_thread_state = new at::ThreadLocalState();

struct Job::Stage : guest_work {
    Stage(std::shared_ptr<Job> job, void (Job::*body)(CUcontext))
        : guest_work{run_stage, release_stage}, job(std::move(job)), body(body) {
    }

    static void release_stage(guest_work *self) {
        delete static_cast<Stage *>(self);
    }

    static CUresult run_stage(guest_work *self, CUcontext context) {
        const auto *stage = static_cast<Stage *>(self);
        Job &job = *stage->job;
        if ((job.returned && !job.launched) || (job.outer && job.outer->has_launched()))
            return CUDA_SUCCESS;
        const at::ThreadLocalStateGuard plain(*plain_thread_state);
        const c10::InferenceMode inference;
        const Silence silence; // the op's own code has given its warnings
        try {
            (job.*stage->body)(context);
            return CUDA_SUCCESS;
        } catch (const IllegalAddress &) {
            return CUDA_ERROR_ILLEGAL_ADDRESS;
        } catch (const std::exception &error) { // such as a bad index, which a GPU reports in the same way
            const std::string_view message = error.what();
            std::cerr << "the simulator failed to compute " << job.name() << ": "
                      << message.substr(0, message.find('\n')) << std::endl;
            return CUDA_ERROR_ASSERT;
        }
    }

    const std::shared_ptr<Job> job;
    void (Job::*const body)(CUcontext);
};

Job::Job(const c10::OperatorHandle &op, const StandIn &stand_in, c10::ArrayRef<IValue> given,
         std::shared_ptr<Job> outer)
    : op(op), stand_in(stand_in), outer(std::move(outer)) {
    for (const IValue &argument : given) {
        if (argument.isDevice())
            arguments.emplace_back(at::Device(at::kCPU));
        else
            arguments.push_back(argument.isGenerator() ? IValue() : map_tensors(argument, held));
    }
    if (draws(op, given))
        philox = peek_at_generator(op, given);
}

void Job::queue(void (Job::*body)(CUcontext)) {
    auto stage = std::make_unique<Stage>(shared_from_this(), body);
    const CUstream stream = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(outcome(bind_thread() ?: simulated.simulator_submit(stream, stage.get())));
    static_cast<void>(stage.release());
}

void Job::begin() {
    queue(&Job::compute);
}

void Job::end(const std::vector<Tensor> &written) {
    if (!launched)
        return;
    for (const Tensor &tensor : written)
        destinations.push_back(tensor.defined() && tensor.is_cuda() ? held(tensor) : Tensor());
    queue(&Job::store);
}

void Job::compute_as(CUcontext context, bool widens) {
    Stack operands;
    for (size_t i = 0; i < arguments.size(); i++) {
        operands.push_back(map_tensors(arguments[i], [&](const Tensor &argument) {
            const Tensor tensor = opened(context, argument);
            if (widens && at::isReducedFloatingType(tensor.scalar_type()))
                return tensor.to(at::kFloat);
            return is_written(op.schema(), arguments, i) ? tensor.clone() : tensor;
        }));
    }
    const auto generator = philox ? std::optional(generator_at(context, *philox)) : std::nullopt;
    values = written_tensors(op.schema(), operands, run_on_cpu(op, stand_in, operands, generator));
}

// A GPU's kernels accumulate halves in float32. Pointwise ops and draws round by rules of their own. Where
// the CPU's kernel refuses the one way, it takes the other.
void Job::compute(CUcontext context) {
    const bool widens =
        !op.hasTag(at::Tag::pointwise) && name() != "aten::copy_" && (!philox || stand_in.values);
    failure = nullptr;
    for (const bool attempt : {widens, !widens}) {
        try {
            compute_as(context, attempt);
            failure = nullptr;
            return;
        } catch (const std::exception &) { // it matters only if the op turns out to launch
            failure = failure ? failure : std::current_exception();
        }
    }
}

void Job::store(CUcontext context) {
    if (failure)
        std::rethrow_exception(failure);
    const std::vector<Tensor> computed = std::exchange(values, {});
    TORCH_CHECK(computed.size() == destinations.size(), "the CPU gives another number of results");
    for (size_t i = 0; i < computed.size(); i++) {
        if (!destinations[i].defined() || destinations[i].numel() == 0)
            continue;
        Tensor destination = opened(context, destinations[i]), value = computed[i];
        if (stand_in.values && !value.defined()) {
            destination.zero_();
            continue;
        }
        TORCH_CHECK(value.defined() && value.numel() == destination.numel(), "the CPU does not give result ",
                    i);
        value = value.reshape(destination.sizes());
        for (int64_t axis = 0; axis < destination.dim(); axis++) {
            if (destination.stride(axis) == 0) { // `fill_` may write to an expanded tensor
                destination = destination.narrow(axis, 0, 1);
                value = value.narrow(axis, 0, 1);
            }
        }
        destination.copy_(value);
    }
}
