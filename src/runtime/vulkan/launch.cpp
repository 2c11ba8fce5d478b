#include "runtime/vulkan/launch.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <set>
#include <span>
#include <spirv/unified1/spirv.hpp11>

#include "runtime/staging.h"
#include "runtime/vulkan/batch.h"
#include "support/error.h"
#include "support/shader_interface.h"

namespace tegula::vulkan {
namespace {

constexpr size_t kHeaderWords = 5;
/// NVIDIA's driver fails past this, and gives no reason.
constexpr size_t kSafeTableBytes = 64 << 10;

/// A SPIR-V instruction. One from a damaged file may lack operands.
struct Instruction {
  std::span<const uint32_t> words;

  spv::Op op() const { return static_cast<spv::Op>(words[0] & spv::OpCodeMask); }
  uint32_t operator[](size_t index) const {
    if (index >= words.size()) throw Error({}, "the kernel's SPIR-V is damaged: an instruction lacks an operand");
    return words[index];
  }
};

/// Whether an instruction asks for a float mode, or for the capability of one, that the device does not offer.
bool is_unoffered_mode(const Context& context, const Instruction& words) {
  const spv::Op op = words.op();
  const auto is_float_control = [](uint32_t value, auto first, auto last) {
    return value >= static_cast<uint32_t>(first) && value <= static_cast<uint32_t>(last);
  };
  const bool declares = op == spv::Op::OpCapability &&
                        is_float_control(words[1], spv::Capability::DenormPreserve, spv::Capability::RoundingModeRTZ);
  const bool sets = op == spv::Op::OpExecutionMode &&
                    is_float_control(words[2], spv::ExecutionMode::DenormPreserve, spv::ExecutionMode::RoundingModeRTZ);
  return (declares || sets) && std::ranges::none_of(context.float_modes, [&](const Context::FloatMode& offer) {
           return declares ? words[1] == offer.capability : words[2] == offer.mode && words[3] == offer.bits;
         });
}

/// The artifact's module without the float modes that the device lacks. Throws if it lacks anything else.
///
/// lavapipe takes a subgroup's barrier for the whole block's, and abandons subgroups that meet more of them than others
/// do. A software driver's lanes are one vector and cannot drift apart, so there such a barrier only orders memory.
std::vector<uint32_t> code_for(const Context& context, const Artifact& artifact) {
  std::vector<uint32_t> given(artifact.binary.size() / sizeof(uint32_t));
  std::memcpy(given.data(), artifact.binary.data(), given.size() * sizeof(uint32_t));
  std::vector<uint32_t> kept(given.begin(), given.begin() + kHeaderWords);
  std::set<uint32_t> subgroup_scopes;
  for (size_t start = kHeaderWords; start != given.size(); start += given[start] >> spv::WordCountShift) {
    const Instruction at{{&given[start], given[start] >> spv::WordCountShift}};
    const spv::Op op = at.op();
    if (op == spv::Op::OpCapability && context.missing.contains(at[1])) {
      throw UnsupportedError({}, "{}() needs {}, which {} lacks", artifact.name, context.missing.at(at[1]),
                             context.description.name);
    }
    if (op == spv::Op::OpConstant && at[3] == static_cast<uint32_t>(spv::Scope::Subgroup))
      subgroup_scopes.insert(at[2]);
    if (op == spv::Op::OpControlBarrier && context.description.is_software && subgroup_scopes.contains(at[1])) {
      kept.insert(kept.end(),
                  {3U << spv::WordCountShift | static_cast<uint32_t>(spv::Op::OpMemoryBarrier), at[2], at[3]});
      continue;
    }
    if (!is_unoffered_mode(context, at)) kept.insert(kept.end(), at.words.begin(), at.words.end());
  }
  return kept;
}

size_t table_bytes(const std::vector<uint32_t>& code) {
  size_t words = 0;
  for (size_t start = kHeaderWords; start != code.size(); start += code[start] >> spv::WordCountShift) {
    const Instruction at{{&code[start], code[start] >> spv::WordCountShift}};
    if (at.op() == spv::Op::OpConstantComposite) words += at.words.size();
  }
  return words * sizeof(uint32_t);
}

std::string spell(uint64_t bits, DType type) {
  if (type == DType::Float32) return text("{:.7g}", std::bit_cast<float>(static_cast<uint32_t>(bits)));
  if (type == DType::Float64) return text("{:.16g}", std::bit_cast<double>(bits));
  return type == DType::UInt64 ? std::to_string(bits) : std::to_string(static_cast<int64_t>(bits));
}

class Pipelines final : public Module {
 public:
  Pipelines(const Artifact& artifact, const std::string& cached)
      : name_(artifact.name), launches_(artifact.launches), messages_(artifact.messages) {
    try {
      create(code_for(context_, artifact), cached);
    } catch (const Error&) {
      release();
      throw;
    }
  }
  Pipelines(const Pipelines&) = delete;
  Pipelines& operator=(const Pipelines&) = delete;
  ~Pipelines() override { release(); }

  std::string cache_data() const {
    size_t bytes = 0;
    context_.api.GetPipelineCacheData(context_.device, cache_, &bytes, nullptr);
    std::string data(bytes, '\0');
    return context_.api.GetPipelineCacheData(context_.device, cache_, &bytes, data.data()) == VK_SUCCESS
               ? data.substr(0, bytes)
               : "";
  }

  void run(const Call& call) override {
    Batch& batch = *static_cast<Batch*>(call.stream);
    PushConstants constants{.log = messages_.empty() ? 0 : open_log(batch)};
    if (call.words.size() <= PushConstants::kWords) {
      std::ranges::copy(call.words, constants.words.begin());
    } else {
      const size_t bytes = call.words.size_bytes();
      const Memory*& table = batch.arguments;
      if (table == nullptr || table->bytes() != bytes || std::memcmp(table->data(), call.words.data(), bytes) != 0) {
        table = &batch.allocate(bytes, Memory::Place::Host);
        std::memcpy(table->data(), call.words.data(), bytes);
      }
      constants.words[0] = table->address();
    }
    const GladVulkanContext& api = context_.api;
    for (size_t index = 0; index < launches_.size(); ++index) {
      const int64_t blocks = launches_[index].blocks.evaluate(call.symbols);
      VkCommandBuffer commands = batch.next(VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
      api.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipelines_[index]);
      for (int64_t first = 0; first < blocks; first += context_.most_groups) {
        constants.first_block = first;
        constants.blocks = blocks;
        api.CmdPushConstants(commands, context_.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(constants), &constants);
        api.CmdDispatch(commands, std::min<int64_t>(blocks - first, context_.most_groups), 1, 1);
      }
    }
  }

 private:
  void create(const std::vector<uint32_t>& code, const std::string& cached) {
    const GladVulkanContext& api = context_.api;
    const std::string action = text("compiling {}()", name_);
    const VkShaderModuleCreateInfo shader{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                          .codeSize = code.size() * sizeof(uint32_t),
                                          .pCode = code.data()};
    context_.check(api.CreateShaderModule(context_.device, &shader, nullptr, &shader_), action);
    const VkPipelineCacheCreateInfo cache{.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                          .initialDataSize = cached.size(),
                                          .pInitialData = cached.data()};
    context_.check(api.CreatePipelineCache(context_.device, &cache, nullptr, &cache_), action);
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups{
        .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
        .requiredSubgroupSize = static_cast<uint32_t>(context_.description.limits.subgroup_size)};
    for (const Artifact::Launch& launch : launches_) {
      const VkComputePipelineCreateInfo request{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                                .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                          .pNext = context_.sets_subgroup_size ? &subgroups : nullptr,
                                                          .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                          .module = shader_,
                                                          .pName = launch.entry.c_str()},
                                                .layout = context_.layout};
      const VkResult result =
          api.CreateComputePipelines(context_.device, cache_, 1, &request, nullptr, &pipelines_.emplace_back());
      if (const size_t bytes = result == VK_ERROR_UNKNOWN ? table_bytes(code) : 0; bytes > kSafeTableBytes) {
        throw UnsupportedError({}, "{}() needs {} bytes of layout tables, which {} refuses", name_, bytes,
                               context_.description.name)
            .hint("give T.Fragment extents and thread counts that are powers of two, or use smaller tiles");
      }
      context_.check(result, action);
    }
  }

  void release() {
    if (context_.is_inherited()) return;
    for (VkPipeline pipeline : pipelines_) context_.api.DestroyPipeline(context_.device, pipeline, nullptr);
    context_.api.DestroyPipelineCache(context_.device, cache_, nullptr);
    context_.api.DestroyShaderModule(context_.device, shader_, nullptr);
  }

  uint64_t open_log(Batch& batch) const {
    if (batch.log != nullptr) return batch.log->address();
    // Most kernels with a message only check something, and write no record.
    const bool prints = !std::ranges::all_of(messages_, &Artifact::Message::fails);
    batch.log = &batch.allocate(prints ? sizeof(MessageLog) : offsetof(MessageLog, words), Memory::Place::Host);
    // A record that did not fit is not written, and must not read as one.
    std::memset(batch.log->data(), 0xff, batch.log->bytes());
    std::memset(batch.log->data(), 0, offsetof(MessageLog, words));
    batch.when_finished([this, log = reinterpret_cast<const MessageLog*>(batch.log->data())] { read_log(*log); });
    return batch.log->address();
  }

  void read_log(const MessageLog& log) const {
    std::string lines;
    const uint64_t* record = log.words.data();
    const uint64_t* end = record + std::min(log.used, MessageLog::kWords);
    for (; record < end && *record < messages_.size(); record += messages_[*record].pieces.size()) {
      const Artifact::Message& message = messages_[*record];
      if (record + message.pieces.size() > end) break;
      for (size_t index = 0; index < message.values.size(); ++index) {
        lines += message.pieces[index] + spell(record[index + 1], message.values[index]);
      }
      lines += message.pieces.back() + '\n';
    }
    if (log.used > MessageLog::kWords)
      lines += text("{}() printed more lines than fit, and the rest are lost\n", name_);
    std::fwrite(lines.data(), 1, lines.size(), stdout);
    std::fflush(stdout);
    if (log.failure != 0) throw Error({}, "{}(): {}", name_, messages_.at(log.failure - 1).pieces.front());
  }

  Context& context_ = Context::get();
  std::string name_;
  std::vector<Artifact::Launch> launches_;
  std::vector<Artifact::Message> messages_;
  VkShaderModule shader_ = nullptr;
  VkPipelineCache cache_ = nullptr;
  std::vector<VkPipeline> pipelines_;
};

}  // namespace

std::string compile_pipelines(const Artifact& artifact) { return Pipelines(artifact, "").cache_data(); }

std::unique_ptr<Module> load_pipelines(const Artifact& artifact, const std::string& pipeline_cache) {
  return std::make_unique<Pipelines>(artifact, pipeline_cache);
}

void run_on_gpu(Module& module, const Artifact& artifact, Binding binding, std::span<const Argument> arguments) {
  Batch batch;
  std::vector<const Memory*> copies;
  const bool staged = binding.device.kind == Device::Kind::Host;
  const auto upload = [&](const ByteRange& range) {
    const uint64_t skew = range.first % kStagingAlignment;
    const Memory& copy = *copies.emplace_back(&batch.allocate(skew + range.last - range.first, Memory::Place::Device));
    batch.upload(copy, copy.address() + skew, host_pointer(range.first), range.last - range.first);
    return copy.address() + skew;
  };
  const auto download = [&](const ByteRange& range, uint64_t address) {
    const Memory& copy = **std::ranges::find_if(copies, [&](const Memory* one) { return one->holds(address); });
    batch.download(host_pointer(range.first), copy, address, range.last - range.first);
  };
  if (staged) stage_in(arguments, binding.words, upload);
  for (const Artifact::Parameter& workspace : artifact.workspaces) {
    binding.words.push_back(
        batch.allocate(tensor_for(workspace, binding.symbols).span().last, Memory::Place::Device).address());
  }
  module.run({.words = binding.words, .symbols = binding.symbols, .stream = &batch});
  if (staged) stage_out(artifact, arguments, binding.words, download);
  batch.finish();
}

}  // namespace tegula::vulkan
