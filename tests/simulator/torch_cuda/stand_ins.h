// What the simulator needs for the ops that are more than torch's host code and the CPU's kernel.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

// A call's arguments, by name.
struct Call {
    const c10::FunctionSchema &schema;
    const torch::jit::Stack &arguments;
    const std::optional<at::Generator> &generator; // set if the call draws

    // None if the op has no such argument.
    c10::IValue operator[](const char *name) const {
        const auto position = schema.argumentIndexWithName(name);
        return position ? arguments[*position] : c10::IValue();
    }

    // Undefined if it is None.
    at::Tensor tensor(const char *name) const {
        return (*this)[name].toOptional<at::Tensor>().value_or(at::Tensor());
    }
};

struct StandIn {
    // In place of the CPU's kernel. A result that it leaves undefined is opaque, and becomes zeros.
    torch::jit::Stack (*values)(const Call &) = nullptr;
    // In place of host code that calls cuDNN: allocates the results.
    torch::jit::Stack (*results)(const Call &) = nullptr;
    // The op waits for the device, and is computed at once on copies.
    bool waits = false;
};

// For a name such as "aten::add.out". Most ops need nothing, and get an empty one.
const StandIn &stand_in_for(const c10::OperatorName &name);

// Whether `word` is one of the `words`, which white space separates.
bool is_among(const std::string &word, const char *words);

// Stands for the GPU's generator in this state.
at::Generator generator_for(uint64_t seed, uint64_t offset);
